// Package bufpool lends short-lived copies of message bodies, so that making
// one costs no garbage.
package bufpool

import (
	"math/bits"
	"sync"
)

// classes[n] holds buffers of capacity 1<<n.
var classes [bits.UintSize]sync.Pool

// Copy holds borrowed bytes.
type Copy struct {
	Bytes []byte
}

// Clone returns a copy of b.
func Clone(b []byte) *Copy {
	class := bits.Len(uint(max(len(b), 1) - 1))
	c, ok := classes[class].Get().(*Copy)
	if !ok {
		c = &Copy{Bytes: make([]byte, 0, 1<<class)}
	}
	c.Bytes = append(c.Bytes[:0], b...)
	return c
}

// Free gives the bytes back. Nothing may use them afterwards.
func (c *Copy) Free() {
	classes[bits.Len(uint(cap(c.Bytes)-1))].Put(c)
}
