package rabbit

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/mq/mq/rabbit/internal/wire"
)

func TestUnsettledSharesAcknowledgements(t *testing.T) {
	var l unsettled
	for tag := range uint64(8) {
		l.deliveries = append(l.deliveries, delivery{tag: tag + 1})
	}
	for i, step := range []struct {
		finish []uint64
		all    bool
		want   []wire.Settlement
	}{
		{finish: []uint64{2, 3}},
		{finish: []uint64{1, 5}, want: []wire.Settlement{{Tag: 3, Multiple: true}}},
		{all: true, want: []wire.Settlement{{Tag: 5}}},
		{finish: []uint64{6}, want: []wire.Settlement{{Tag: 6}}}, // 4 is known to be slow
		{finish: []uint64{4, 7, 5}, want: []wire.Settlement{{Tag: 7, Multiple: true}}},
	} {
		for _, tag := range step.finish {
			l.finish(tag)
		}
		if got := l.acknowledge(nil, step.all); !slices.Equal(got, step.want) {
			t.Fatalf("step %d sends %v, want %v", i, got, step.want)
		}
	}
}

func TestUnsettledSettlesEachDeliveryOnceAndAsAsked(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var l unsettled
	var last uint64
	unsettled, asked := map[uint64]bool{}, map[uint64]wire.Settlement{}
	broker := func(settlements []wire.Settlement) {
		for _, s := range settlements {
			if !unsettled[s.Tag] {
				t.Fatalf("%+v would close the channel", s)
			}
			for tag := range unsettled {
				if tag != s.Tag && (!s.Multiple || tag > s.Tag) {
					continue
				}
				if answer, ok := asked[tag]; !ok || answer.Requeue != s.Requeue {
					t.Fatalf("%+v settles %d, whose answer was %+v", s, tag, answer)
				}
				delete(unsettled, tag)
			}
		}
	}
	answer := func(tag uint64, requeue bool) {
		if _, answered := asked[tag]; !answered && unsettled[tag] {
			asked[tag] = wire.Settlement{Requeue: requeue}
		}
		if requeue {
			broker(l.release(nil, tag))
		} else {
			l.finish(tag)
		}
	}
	for range 5000 {
		last++
		l.deliveries, unsettled[last] = append(l.deliveries, delivery{tag: last}), true
		for range 4 {
			answer(last-random.Uint64N(min(last, 8)), random.IntN(5) == 0)
		}
		broker(l.acknowledge(nil, random.IntN(10) == 0))
	}
	for tag := range last {
		answer(tag+1, false)
	}
	if broker(l.acknowledge(nil, true)); len(unsettled)+len(l.deliveries) > 0 {
		t.Errorf("the broker still holds %v, and the unsettled %v", unsettled, l.deliveries)
	}
}
