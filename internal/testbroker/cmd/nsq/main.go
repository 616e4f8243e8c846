// Command nsq runs nsqd or nsqlookupd with the options in a JSON file. NSQ's own
// commands cannot be built from its module, because of a replace directive.
//
//	nsq nsqd|nsqlookupd OPTIONS.json
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/nsqio/nsq/nsqd"
	"github.com/nsqio/nsq/nsqlookupd"
)

type daemon interface {
	Main() error
	Exit()
}

func main() {
	loaders := map[string]func([]byte) (daemon, error){"nsqd": loadNSQD, "nsqlookupd": loadLookupd}
	if len(os.Args) != 3 || loaders[os.Args[1]] == nil {
		log.Fatal("usage: nsq nsqd|nsqlookupd OPTIONS.json")
	}
	if err := serve(loaders[os.Args[1]], os.Args[2]); err != nil {
		log.Fatal(err)
	}
}

func serve(load func([]byte) (daemon, error), file string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	options, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	d, err := load(options)
	if err != nil {
		return err
	}
	defer d.Exit()
	failed := make(chan error, 1)
	go func() { failed <- d.Main() }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		return nil
	}
}

func loadNSQD(options []byte) (daemon, error) {
	o := nsqd.NewOptions()
	if err := json.Unmarshal(options, o); err != nil {
		return nil, err
	}
	d, err := nsqd.New(o)
	if err != nil {
		return nil, err
	}
	if err := d.LoadMetadata(); err != nil {
		return nil, err
	}
	return d, d.PersistMetadata()
}

func loadLookupd(options []byte) (daemon, error) {
	o := nsqlookupd.NewOptions()
	if err := json.Unmarshal(options, o); err != nil {
		return nil, err
	}
	return nsqlookupd.New(o)
}
