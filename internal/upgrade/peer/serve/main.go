// Serve runs a peer on its standard input and output.
package main

import (
	"io"
	"log"
	"os"

	"github.com/mq/mq/internal/upgrade/peer"
)

func main() {
	stdio := struct {
		io.ReadCloser
		io.Writer
	}{os.Stdin, os.Stdout}
	if err := peer.Serve(stdio, os.Stderr); err != nil {
		log.Fatal(err)
	}
}
