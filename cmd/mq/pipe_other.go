//go:build !linux

package main

import "io"

// handOver returns w, since only Linux tells a writer what is unread in its pipe.
func handOver(w io.Writer) io.Writer { return w }
