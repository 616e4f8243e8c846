//go:build race

package mq_test

import "runtime"

// In Go 1.26 all timers of a synctest bubble share one race context, and the detector
// crashes if two threads fire them at once. It finds the same races on one thread.
func init() { runtime.GOMAXPROCS(1) }
