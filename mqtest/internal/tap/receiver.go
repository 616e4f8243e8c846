package tap

import (
	"context"
	"time"

	"github.com/mq/mq/driver"
)

// Receiver returns r with the hooks for receivers in the way.
func Receiver(r driver.Receiver, hooks *Hooks) driver.Receiver {
	wrapped := receiver{r, hooks}
	deferring, defers := r.(driver.Deferrer)
	rewinding, rewinds := r.(driver.Rewinder)
	switch {
	case defers && rewinds:
		return struct {
			deferrer
			driver.Rewinder
		}{deferrer{wrapped, deferring}, rewinding}
	case defers:
		return deferrer{wrapped, deferring}
	case rewinds:
		return struct {
			receiver
			driver.Rewinder
		}{wrapped, rewinding}
	}
	return wrapped
}

type receiver struct {
	driver.Receiver
	hooks *Hooks
}

func (r receiver) Ack(receipts []driver.Receipt) {
	if r.hooks.Ack != nil {
		r.hooks.Ack(r.Receiver, receipts)
		return
	}
	r.Receiver.Ack(receipts)
}

func (r receiver) Release(receipts []driver.Receipt) {
	if r.hooks.Release != nil {
		r.hooks.Release(r.Receiver, receipts)
		return
	}
	r.Receiver.Release(receipts)
}

func (r receiver) SetWindow(n int) {
	if r.hooks.SetWindow != nil {
		r.hooks.SetWindow(r.Receiver, n)
		return
	}
	r.Receiver.SetWindow(n)
}

func (r receiver) Extend(receipts []driver.Receipt) {
	if extender, ok := r.Receiver.(driver.Extender); ok {
		extender.Extend(receipts)
	}
}

func (r receiver) Connected() bool {
	reconnector, ok := r.Receiver.(driver.Reconnector)
	return !ok || reconnector.Connected()
}

func (r receiver) Addressable() bool {
	addressee, ok := r.Receiver.(driver.Addressee)
	return ok && addressee.Addressable()
}

func (r receiver) Lease() time.Duration {
	if group, ok := r.Receiver.(driver.GroupLeaser); ok {
		return group.Lease()
	}
	return 0
}

func (r receiver) ReachedEnd(ctx context.Context) (bool, error) {
	if reporter, ok := r.Receiver.(driver.EndReporter); ok {
		return reporter.ReachedEnd(ctx)
	}
	return false, driver.ErrUnsupported
}

func (r receiver) Close(ctx context.Context) error {
	if r.hooks.CloseReceiver != nil {
		return r.hooks.CloseReceiver(ctx, r.Receiver)
	}
	return r.Receiver.Close(ctx)
}

type deferrer struct {
	receiver
	inner driver.Deferrer
}

func (d deferrer) Defer(receipt driver.Receipt, until time.Time) {
	if d.hooks.Defer != nil {
		d.hooks.Defer(d.inner, receipt, until)
		return
	}
	d.inner.Defer(receipt, until)
}

type inbox struct {
	driver.Inbox
	hooks *Hooks
}

func (i inbox) Deliver(batch []driver.Delivery) {
	i.Inbox.Deliver(i.hooks.Deliver(batch))
}
