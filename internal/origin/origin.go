// Package origin lets package mqsql tell the client what a message has no
// field for. It travels in the call's context, so it passes through a user's own
// Producer or TxProducer.
package origin

import (
	"context"
	"sync/atomic"
	"time"
)

// Origin describes a message that began before the call that publishes it.
type Origin struct {
	// ID names the message, since a middleware may publish others with its context.
	ID string
	// Generated says that the library chose the ID, and the user did not.
	Generated bool
	// Timestamp, unless zero, replaces the time of the call. A delay is not affected.
	Timestamp time.Time
	// Token, unless empty, is the token of the message's transaction. It is unique.
	Token string
	// Periodic says that the message is only the pattern of a job's occurrences.
	Periodic bool
	// Chain, unless nil, ties the message to the earlier ones of its key.
	Chain *Chain
}

type key struct{}

// With returns a context that carries o, in place of any other.
func With(ctx context.Context, o Origin) context.Context { return context.WithValue(ctx, key{}, &o) }

// Of returns the origin of the message with an ID, or the zero Origin.
func Of(ctx context.Context, id string) Origin {
	if id != "" {
		if o, _ := ctx.Value(key{}).(*Origin); o != nil && o.ID == id {
			return *o
		}
	}
	return Origin{}
}

// Chain is messages of one topic and key of which none may be stored after an
// earlier one has failed. The client breaks it when one fails, and then fails the
// rest instead of sending them. A nil Chain never breaks.
type Chain struct {
	broken atomic.Bool
	next   atomic.Pointer[Chain]
}

// Next returns a chain that breaks with c, and whose own break leaves c whole. With
// one for each message, a refusal spares the earlier ones that are still queued.
// It is called at most once on each Chain.
func (c *Chain) Next() *Chain {
	next := &Chain{}
	if c.next.Store(next); c.Broken() {
		next.Break()
	}
	return next
}

// Break stops the rest of the chain.
func (c *Chain) Break() {
	for c != nil && !c.broken.Swap(true) {
		c = c.next.Load()
	}
}

// Broken reports whether a message of the chain has failed.
func (c *Chain) Broken() bool { return c != nil && c.broken.Load() }
