package mqsql

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/origin"
)

// maxKeyTime is how long a key goes on before its progress is recorded.
const maxKeyTime = 500 * time.Millisecond

// keyBatch is the rows of a batch that must be stored one after another: those of a
// topic and key, or a single row with no key, which counts as a key of its own.
type keyBatch struct {
	orderKey string
	hold     hold    // zero unless an earlier round left one
	retry    bool    // the hold is due
	seqs     []int64 // to publish
	waiting  []int64 // to put behind the hold

	rows    []*row // those of seqs that still exist
	started time.Time

	// These belong to publish until it returns.
	confirmed    int
	unreplicated int   // among the confirmed
	failure      error // of rows[confirmed]
}

// orderKeyOf is part of the stored format, as the column "lane" of the holds.
func orderKeyOf(seq int64, topic, key string) string {
	if key == "" {
		return "#" + strconv.FormatInt(seq, 10)
	}
	return topic + "/" + key
}

// publish sends the rows until one fails, stop is closed or the key's time is up.
func (k *keyBatch) publish(ctx context.Context, stop <-chan struct{}, producer mq.Producer) {
	for k.confirmed < len(k.rows) {
		// The first goes alone, so that a key whose broker is away takes little of the client's room.
		client, run := pipelining(producer), undelayed(k.rows[k.confirmed:])
		var err error
		if k.confirmed > 0 && client != nil && len(run) > 1 {
			err = k.publishTogether(ctx, client, run)
		} else {
			err = k.publishOne(ctx, producer, k.rows[k.confirmed])
		}
		if err != nil {
			if ctx.Err() == nil {
				k.failure = err
			}
			return
		}
		select {
		case <-stop:
			return
		default:
			if time.Since(k.started) > maxKeyTime {
				return
			}
		}
	}
}

// pipelining returns producer's client, if that can have many rows of one key under
// way without storing one after an earlier one has failed. A RabbitMQ queue at its
// length limit refuses one message and takes the next.
func pipelining(producer mq.Producer) *mq.Client {
	if client, ok := producer.(*mq.Client); ok && slices.Contains([]string{"NSQ", "RocketMQ", "mem"}, client.Capabilities().Broker) {
		return client
	}
	return nil
}

// undelayed returns the first rows, up to one that the client would not keep in order.
func undelayed(rows []*row) []*row {
	if end := slices.IndexFunc(rows, func(r *row) bool { return r.broken != nil || !r.msg.DeliverAt.IsZero() }); end >= 0 {
		return rows[:end]
	}
	return rows
}

func (k *keyBatch) publishOne(ctx context.Context, producer mq.Producer, r *row) error {
	if r.broken != nil {
		return r.broken
	}
	_, err := producer.Publish(r.withOrigin(ctx, nil), r.topic, r.msg)
	return k.count(err)
}

func (k *keyBatch) publishTogether(ctx context.Context, client *mq.Client, rows []*row) (err error) {
	chain := &origin.Chain{}
	defer chain.Break() // what is still queued when ctx ends is left to the next relay
	var sent []*mq.Confirmation
	for _, r := range rows {
		chain = chain.Next()
		if sent = append(sent, client.PublishAsync(r.withOrigin(ctx, chain), r.topic, r.msg)); chain.Broken() {
			break
		}
	}
	for _, confirmation := range sent {
		if result := confirmation.Wait(ctx); err == nil {
			err = k.count(result)
		}
		if err != nil {
			confirmation.OnDone(func(error) {}) // so that the user's Flush does not report it
		}
	}
	return err
}

// count takes in the result of the next row, and returns it if it is a failure.
func (k *keyBatch) count(result error) error {
	if errors.Is(result, driver.ErrUnreplicated) { // consumers will get it, so another try would multiply it
		k.unreplicated++
	} else if result != nil {
		return result
	}
	k.confirmed++
	return nil
}

// failed reports whether the key stopped at a message that has to wait.
func (k *keyBatch) failed() bool { return k.failure != nil && !errors.Is(k.failure, mq.ErrClosed) }

// rejected reports whether some groups may have got the message that failed.
func (k *keyBatch) rejected() bool { return errors.Is(k.failure, mq.ErrRejected) }

// answered reports whether the broker confirmed or refused anything.
func (k *keyBatch) answered() bool { return k.confirmed > 0 || k.failed() && !transient(k.failure) }

func transient(err error) bool {
	return !errors.Is(err, mq.ErrRejected) && slices.ContainsFunc([]error{mq.ErrUnavailable, mq.ErrUnconfirmed, context.DeadlineExceeded},
		func(kind error) bool { return errors.Is(err, kind) })
}
