//go:build !linux

package main

import "io"

// seesIntoPipes says whether a writer can tell what is unread in its pipe.
const seesIntoPipes = false

func handOver(w io.Writer) io.Writer { return w }
