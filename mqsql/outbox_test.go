package mqsql_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/mqsql"
)

func TestOutboxKeepsEveryByte(t *testing.T) {
	on(t, dialects, func(r *rig) {
		const odd = "\x00'\"\\?$1 é😀\u2028\ufffd<&> "
		everyByte := make([]byte, 256)
		for i := range everyByte {
			everyByte[i] = byte(i)
		}
		longest := strings.Repeat("€", 85)
		sent := map[string]mq.Message{}
		tx := r.begin()
		for _, msg := range []mq.Message{
			{},
			{ID: odd, Key: odd, Tag: odd, Headers: map[string]string{odd: odd, "empty": ""}, Body: everyByte},
			{ID: longest, Key: longest, Tag: longest, Headers: map[string]string{"h": strings.Repeat("\x01", mq.MaxHeadersSize-1)}},
			{Body: bytes.Repeat(everyByte, 1000)},
		} {
			id, err := r.store.Enqueue(r.Context(), tx, "Orders.v1", msg)
			r.must(err)
			sent[id] = msg
		}
		r.must(tx.Commit())

		client := r.memClient()
		deliveries := r.subscribe(client, "Orders.v1")
		r.relay(r.store, client)
		for range len(sent) {
			d := receive(r, deliveries)
			want, known := sent[d.ID]
			delete(sent, d.ID)
			if !known || d.Key != want.Key || d.Tag != want.Tag || !maps.Equal(d.Headers, want.Headers) || !bytes.Equal(d.Body, want.Body) {
				r.Errorf("message %q arrived changed", d.ID)
			}
		}
		r.awaitOutbox(0)
	})
}

func TestEnqueueRollsBackWithItsTransaction(t *testing.T) {
	on(t, dialects, func(r *rig) {
		tx := r.begin()
		_, err := r.store.Enqueue(r.Context(), tx, "orders", mq.Message{})
		r.must(errors.Join(err, tx.Rollback()))
		r.wantCount("mq_outbox", 0)
	})
}

func TestEnqueueRefusesBadMessagesAtOnce(t *testing.T) {
	on(t, dialects, func(r *rig) {
		tx := r.begin()
		if _, err := r.store.Enqueue(r.Context(), tx, "no spaces", mq.Message{}); !errors.Is(err, mq.ErrInvalid) {
			r.Errorf("a bad topic: %v", err)
		}
		msgs := make([]mq.Message, 300)
		msgs[250].Key = strings.Repeat("k", 256)
		if _, err := r.store.EnqueueBatch(r.Context(), tx, "orders", msgs); !errors.Is(err, mq.ErrTooLarge) || !strings.Contains(err.Error(), "message 250") {
			r.Errorf("a long key: %v", err)
		}
		if msgs[0].ID != "" {
			r.Error("the caller's messages were changed")
		}
		r.must(errors.Join(r.effect(r.Context(), tx), tx.Commit()))
		r.wantCount("mq_outbox", 0)
	})
}

func TestDelayCountsFromTheEnqueue(t *testing.T) {
	on(t, dialects, func(r *rig) {
		exact := time.Now().Add(time.Hour)
		before := time.Now()
		r.enqueue("orders", mq.Message{Key: "k", Delay: time.Hour}, mq.Message{Key: "k", DeliverAt: exact}, mq.Message{Key: "k", DeliverAt: time.Unix(-1e12, 0)})
		after := time.Now()
		p := &recorder{}
		r.relay(r.store, p)
		r.awaitOutbox(0)

		got := p.messages()
		for i, span := range [][2]time.Time{{before.Add(time.Hour), after.Add(time.Hour)}, {exact, exact}, {}} {
			if at := got[i].DeliverAt; got[i].Delay != 0 || at.Before(span[0]) || at.After(span[1].Add(time.Millisecond)) {
				r.Errorf("message %d is due at %v after %v, want within %v", i, at, got[i].Delay, span)
			}
		}
	})
}

func TestEnqueueRunsMiddleware(t *testing.T) {
	on(t, sqlite, func(r *rig) {
		type traceKey struct{}
		var heard []error
		veto := errors.New("veto")
		store := r.open(mqsql.WithPublishMiddleware(func(ctx context.Context, topic string, msg *mq.Message) (func(error), error) {
			msg.Headers["trace"] = fmt.Sprint(ctx.Value(traceKey{}), " ", topic, " ", msg.ID)
			return func(err error) { heard = append(heard, err) }, nil
		}, func(_ context.Context, _ string, msg *mq.Message) (func(error), error) {
			if msg.Tag == "vetoed" {
				return nil, veto
			}
			return nil, nil
		}))
		ctx, headers := context.WithValue(r.Context(), traceKey{}, "request-1"), map[string]string{"own": "x"}
		id, err := store.Enqueue(ctx, r.db, "orders", mq.Message{Headers: headers})
		r.must(err)
		if _, err := store.Enqueue(ctx, r.db, "orders", mq.Message{Tag: "vetoed"}); !errors.Is(err, veto) {
			r.Errorf("Enqueue = %v, want the veto", err)
		}
		if len(heard) != 2 || heard[0] != nil || !errors.Is(heard[1], veto) || len(headers) != 1 {
			r.Errorf("the middleware heard %v, and the caller's headers are %v", heard, headers)
		}

		p := &recorder{}
		r.relay(store, p)
		r.awaitOutbox(0)
		if got := p.messages(); len(got) != 1 || !maps.Equal(got[0].Headers, map[string]string{"own": "x", "trace": "request-1 orders " + id}) {
			r.Errorf("published %+v", got)
		}
	})
}

func TestLargeMessagesGoInParts(t *testing.T) {
	on(t, servers, func(r *rig) {
		msgs, ids := series("k", 20) // more than MariaDB takes in one statement
		body := make([]byte, 1<<20)
		for i := range msgs {
			msgs[i].Body = body
		}
		r.enqueue("orders", msgs...)
		p := &recorder{}
		r.relay(r.store, p)
		r.awaitOutbox(0)
		r.wantIDs(p, "k", ids...)
	})
}
