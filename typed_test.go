package mq_test

import (
	"context"
	"encoding/xml"
	"fmt"
	"math"
	"math/big"
	"strings"
	"testing"
	"time"

	"github.com/mq/mq"
)

type invoice struct {
	Number int
	Total  float64
}

func (r *rig) noteInvoice(_ context.Context, v invoice, d *mq.Delivery) error {
	r.note(fmt.Sprint(v, " ", string(d.Body)))
	return nil
}

func TestTopicCodecs(t *testing.T) {
	for body, codec := range map[string]mq.Codec[invoice]{
		`{"Number":7,"Total":1.5}`:                                nil,
		"<invoice><Number>7</Number><Total>1.5</Total></invoice>": mq.CodecOf[invoice](xml.Marshal, xml.Unmarshal),
	} {
		withRig(t, func(t *testing.T, r *rig) {
			topic := mq.Topic[invoice]{Name: "jobs", Codec: codec}
			r.started(topic.Subscribe(t.Context(), r, "workers", r.noteInvoice))
			_, err := topic.Publish(t.Context(), r, invoice{7, 1.5})
			r.ok(err)
			r.same(r.after(0), "{7 1.5} "+body)
		})
	}
}

func TestTopicDeadLettersWhatItCannotDecode(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.started(mq.Topic[invoice]{Name: "jobs"}.Subscribe(t.Context(), r, "workers", r.noteInvoice))
		const marked = "\uFEFF{\"Number\":1}\r\n"
		_, err := r.PublishBatch(t.Context(), "jobs", []mq.Message{{ID: "bad", Body: []byte(`{"Number":"one"}`)}, {Body: []byte(marked)}})
		r.ok(err)
		r.same(r.after(0), "{1 0} "+marked)
		if dead := r.dead(); len(dead) != 1 || !strings.HasPrefix(dead[0], "bad: decode mq_test.invoice: ") || !strings.Contains(dead[0], "Number") {
			t.Errorf("dead letters: %q", dead)
		}
	})
}

func TestTopicRefusals(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		topic := mq.Topic[invoice]{Name: "jobs"}
		_, err := topic.Publish(t.Context(), r, invoice{Total: math.NaN()})
		r.fails(err, mq.ErrInvalid)
		_, err = topic.Subscribe(t.Context(), r, "workers", nil)
		r.fails(err, mq.ErrInvalid)
	})
}

func TestTopicUsesMarshallersOnPointers(t *testing.T) {
	msg, err := mq.Topic[big.Int]{}.Encode(*big.NewInt(42))
	if err != nil || string(msg.Body) != "42" {
		t.Errorf("got %s, %v", msg.Body, err)
	}
}

// pointerCodec is as protobuf's, which takes only a pointer to the message itself.
type pointerCodec struct{ mq.Codec[*invoice] }

func (pointerCodec) ContentType() string { return "application/xml" }

func TestTopicOfPointersWithKeyDelayAndContentType(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		topic := mq.Topic[*invoice]{Name: "jobs", Key: func(v *invoice) string { return fmt.Sprint(v.Number) }}
		topic.Codec = pointerCodec{mq.CodecOf[*invoice](
			func(v any) ([]byte, error) { return xml.Marshal(v.(*invoice)) },
			func(body []byte, v any) error { return xml.Unmarshal(body, v.(*invoice)) })}
		r.started(topic.Subscribe(t.Context(), r, "workers", func(_ context.Context, v *invoice, d *mq.Delivery) error {
			r.note(fmt.Sprint(*v, " ", d.Key, " ", d.Headers["content-type"]))
			return nil
		}))
		_, err := topic.PublishAfter(t.Context(), r, time.Hour, &invoice{7, 1.5})
		r.ok(err)
		r.same(r.after(time.Hour - 1))
		r.same(r.after(1), "{7 1.5} 7 application/xml")
	})
}
