package rabbit

import (
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rabbit/internal/ladder"
	"github.com/mq/mq/rabbit/internal/wire"
)

// The ladder is shared, so the broker cannot count one destination's delayed messages.
// Each batch of them therefore leaves a record in that destination's tally: the time of
// writing, and those at which they leave the ladder. A record expires with the last, and no
// message depends on it.
const (
	// maxRecords is what a tally holds. While it is full, the count is unknown.
	maxRecords = 20_000
	timeBytes  = 8

	// recordWait is how long a publish waits for its record to be written out.
	recordWait = 100 * time.Millisecond
)

var errHandBack = errors.New("closing the channel hands the records back")

// tally is a queue of records. Its marker, an exchange that routes nothing, says
// that the destination has had delayed messages, also where there is no room for the queue.
type tally struct {
	marker exchange
	queue  queue
	key    string // on the ladder's exchange, to which whoever delays may write
}

func (p place) tally() tally {
	name := ladderName + "/tally/" + p.stem()
	return tally{
		marker: exchange{name: name, kind: amqp.ExchangeFanout, internal: true},
		queue: queue{name: name, mustBeSeen: true, args: amqp.Table{
			"x-queue-type": "classic", "x-max-length": int32(maxRecords), "x-overflow": "reject-publish",
		}},
		key: "tally." + ladder.Word(p.name),
	}
}

func (t tally) needs() []resource {
	return []resource{t.marker, t.queue, exchange{name: ladderName, kind: amqp.ExchangeTopic}, binding{from: ladderName, to: t.queue.name, key: t.key}}
}

// record tallies the messages that have been confirmed. It waits for no confirm.
func (s *batchPart) record(ctx context.Context) {
	now := time.Now().UnixMilli()
	times, latest := binary.BigEndian.AppendUint64(nil, uint64(now)), now
	for _, p := range s.messages {
		if p.Err == nil {
			times, latest = binary.BigEndian.AppendUint64(times, uint64(p.leaves)), max(latest, p.leaves)
		}
	}
	life := latest - now
	if life == 0 {
		return
	}
	record, key := amqp.Publishing{DeliveryMode: amqp.Persistent, Expiration: strconv.FormatInt(life, 10), Body: times}, s.route.tally().key
	ctx, cancel := context.WithTimeout(ctx, recordWait)
	defer cancel()
	_ = s.Do(ctx, func(ch *amqp.Channel) error { return ch.Publish(ladderName, key, false, false, record) })
}

// countDelayed counts a group's own delayed messages and its topic's, or returns -1.
func (c *conn) countDelayed(ctx context.Context, w *wire.Conn, group driver.Address) (total int64, err error) {
	topic, now := c.topic(group.Topic), time.Now()
	if c.traits(group.Topic).Internal {
		return -1, nil
	}
	if !topic.theirs { // an account that was given no such marker was given no tally either
		err = w.Do(ctx, groupsMarker(topic).find)
	}
	for _, p := range slices.CompactFunc([]place{topic, c.place(group)}, func(a, b place) bool { return a.name == b.name }) {
		if err != nil {
			break
		}
		t, count := p.tally(), int64(0)
		if err = w.Do(ctx, t.marker.find); missing(err) {
			err = nil
		} else if err == nil {
			count, err = c.readTally(ctx, w, t.queue.name, now)
		}
		if total += count; count < 0 {
			return -1, err
		}
	}
	if refused(err, amqp.NotFound) || refused(err, amqp.AccessRefused) {
		return -1, nil
	}
	return total, err
}

// readTally waits for other readers, since each holds all the records for a moment.
func (c *conn) readTally(ctx context.Context, w *wire.Conn, name string, at time.Time) (int64, error) {
	for deadline := time.Now().Add(c.WriteTimeout); time.Now().Before(deadline); {
		state, err := w.Inspect(ctx, name)
		switch {
		case err != nil, isBlank(state):
			return 0, err
		case state.Messages >= maxRecords:
			return -1, nil
		case state.Consumers == 0:
			counted := make(chan int64, 1) // a request may outlive its caller
			err = w.Do(ctx, func(ch *amqp.Channel) error { return sumRecords(ch, state, at, counted) })
			if errors.Is(err, errHandBack) {
				return <-counted, nil
			}
			if _, text := wire.Refusal(err); !strings.Contains(text, "exclusive use") {
				return 0, err
			}
		}
		if err := driverkit.Sleep(ctx, pollInterval); err != nil {
			return 0, err
		}
	}
	return -1, nil
}

// sumRecords also removes those that have expired behind one that has not.
func sumRecords(ch *amqp.Channel, state amqp.Queue, at time.Time, counted chan<- int64) error {
	if err := ch.Qos(0, 0, false); err != nil {
		return err
	}
	records, err := ch.Consume(state.Name, "", false, true, false, false, nil)
	var total int64
	// Some may expire meanwhile. Once none is ready, a few more round trips see the rest arrive.
	for left, looks := state.Messages, 0; err == nil && left > 0 && looks < 3; {
		select {
		case record, open := <-records:
			if !open {
				return amqp.ErrClosed
			}
			waiting, expired := readRecord(record.Body, at)
			if total, left, looks = total+waiting, left-1, 0; expired {
				err = record.Ack(false)
			}
		case <-time.After(pollInterval):
			if state, err = ch.QueueDeclarePassive(state.Name, true, false, false, false, nil); state.Messages == 0 {
				looks++
			}
		}
	}
	if err != nil {
		return err
	}
	counted <- total
	return errHandBack
}

// readRecord counts the messages that were in the ladder at one instant. A record written
// since is left out, as its messages may have been counted on their last round.
func readRecord(record []byte, at time.Time) (waiting int64, expired bool) {
	if len(record) < timeBytes {
		return 0, true
	}
	instant := uint64(at.UnixMilli())
	if binary.BigEndian.Uint64(record) > instant {
		return 0, false
	}
	for leaves := range slices.Chunk(record[timeBytes:], timeBytes) {
		if len(leaves) == timeBytes && binary.BigEndian.Uint64(leaves) > instant {
			waiting++
		}
	}
	return waiting, waiting == 0
}
