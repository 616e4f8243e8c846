package mqtest

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/mqtest/internal/tap"
)

// defect is one way to get a driver wrong, and how the suite must say so.
type defect struct {
	caughtBy, complaint string
	hooks               tap.Hooks
}

var defects = map[string]defect{
	"ConfirmsBeforeStoring": {"Publish/01_ConfirmedMeansStored", "never got", storingOneLate()},
	"DropsEmptyHeaders": {"Publish/05_ArrivesByteForByte", "Headers changed", altering(func(msg *driver.Outgoing) {
		msg.Headers = maps.Clone(msg.Headers)
		maps.DeleteFunc(msg.Headers, func(_, value string) bool { return value == "" })
	})},
	"TrimsKeys": {"Publish/05_ArrivesByteForByte", "Key changed", altering(func(msg *driver.Outgoing) {
		msg.Key = strings.TrimSpace(msg.Key)
	})},
	"RestampsCopies": {"Consume/09_LastAttemptIsDeadLettered", "Timestamp changed", altering(func(msg *driver.Outgoing) {
		msg.Timestamp = time.Now()
	})},
	"DeduplicatesByID": {"Publish/05_IDsNeverDeduplicate", "never got", dropping(repeats())},
	"OverstatesItsSizeLimit": {"Publish/03_LargestMessageCanBeRetried", "never got", dropping(func(msg *driver.Outgoing) bool {
		return isCopy(msg) && len(msg.Body) > 1<<20
	})},
	"FoldsDotsInNames":        {"Groups/06_SimilarNamesShareNothing", "never got", foldingDots()},
	"DeclaresNothing":         {"Groups/07_OfflineGroupCatchesUp", "never got", declaringNothing()},
	"NeverAcknowledges":       {"Consume/08_FinishedMessagesStayFinished", "too many deliveries", neverAcknowledging()},
	"AcknowledgesAnother":     {"Consume/08_FinishedMessagesStayFinished", "never got", acknowledgingAllBefore()},
	"AcknowledgesOnRelease":   {"Consume/12_ShutdownHandsBackUnstarted", "never got", tap.Hooks{Release: driver.Receiver.Ack}},
	"AcknowledgesOnClose":     {"Crash/Consumer", "never got", acknowledgingOnClose()},
	"IgnoresTheWindow":        {"Consume/08_LimitsHoldOverABacklog", "in-flight limit", joining(func(in *driver.Intake) { in.Window = 1 << 20 })},
	"StarvesASecondMember":    {"Consume/08_LimitsHoldOverABacklog", "second member", starvingOnALog()},
	"CountsNoRedeliveries":    {"Consume/10_EndlessRedeliveryIsDeadLettered", "counted 0", tap.Hooks{Deliver: uncounted}},
	"RetriesToEveryGroup":     {"Consume/09_FailureComesBackToItsGroup", "too many deliveries", altering(func(msg *driver.Outgoing) { msg.To.Group = "" })},
	"ForgetsAttempts":         {"Consume/09_FailureComesBackToItsGroup", "came with Attempts", altering(func(msg *driver.Outgoing) { msg.Attempts = 0 })},
	"DropsAfterTwentyTries":   {"Consume/09_NoHiddenLimitOnRetries", "never got", dropping(func(msg *driver.Outgoing) bool { return msg.Attempts >= 20 })},
	"DeliversEarly":           {"Delay/15_NeverEarly", "early", altering(func(msg *driver.Outgoing) { msg.DueAt = msg.DueAt.Truncate(50 * time.Millisecond) })},
	"DelaysInOneLine":         {"Delay/15_NeverBehindALongerOne", "never got", altering(queuingDelays())},
	"WrapsLongDelays":         {"Delay/15_FromThePastToAYear", "too many deliveries", altering(wrappingDelays)},
	"LosesHalfMessages":       {"Crash/AfterTheLocalCommit", "never got", dropping(isHalf)},
	"ShowsHalfMessages":       {"Transactions/16_InvisibleUntilCommit", "too many deliveries", showingHalves()},
	"SharesOrderedGroups":     {"Modes/GroupCannotChangeMode", "want mq: invalid", joiningAs(driver.Ordered, driver.Shared)},
	"ShufflesOrderedGroups":   {"Modes/OrderHoldsThroughRetries", "out of order", tap.Hooks{Deliver: reversed}},
	"SharesBroadcasts":        {"Modes/BroadcastReachesLiveSubscribers", "never got", joiningAs(driver.Private, driver.Shared)},
	"KeepsItsShareWhenPaused": {"Sharing/22_PausedMemberKeepsNoShare", "never got", keepingWhenPaused()},
	"ReleasesToItself":        {"Sharing/22_ReleaseReachesAnotherMember", "never got", tap.Hooks{Release: func(driver.Receiver, []driver.Receipt) {}}},
	"SharesOneTimeout":        {"Sharing/11_MembersMayHaveDifferentTimeouts", "too many deliveries", sharingTimeouts()},
	"HasNoTimer":              {"Delay/15_CostsFewDeliveries", "back and forth", deliveringAtOnce()},
	"StoresKeysInAnyOrder":    {"Modes/20_KeysAreStoredInOrder", "out of order", tap.Hooks{Publish: publishingReversed}},
	"LeaksAGoroutine":         {"Groups/06_BadNamesAreRefused", "goroutines outlived", tap.Hooks{Opened: leakGoroutine}},
	"LeaksASocket":            {"Groups/06_BadNamesAreRefused", "sockets left open", tap.Hooks{Opened: leakSocket}},
}

// publishing has the broker store what rewrite makes of each message, and confirms it.
func publishing(rewrite func(driver.Outgoing) []*driver.Outgoing) tap.Hooks {
	return tap.Hooks{Publish: func(ctx context.Context, conn driver.Conn, batch []*driver.Outgoing) {
		for _, msg := range batch {
			conn.Publish(ctx, rewrite(*msg))
		}
	}}
}

func altering(alter func(*driver.Outgoing)) tap.Hooks {
	return publishing(func(msg driver.Outgoing) []*driver.Outgoing {
		alter(&msg)
		return []*driver.Outgoing{&msg}
	})
}

func dropping(picks func(*driver.Outgoing) bool) tap.Hooks {
	return publishing(func(msg driver.Outgoing) []*driver.Outgoing {
		return slices.DeleteFunc([]*driver.Outgoing{&msg}, picks)
	})
}

func storingOneLate() tap.Hooks {
	var waiting atomic.Pointer[driver.Outgoing]
	return publishing(func(msg driver.Outgoing) []*driver.Outgoing {
		msg.Body = slices.Clone(msg.Body)
		if previous := waiting.Swap(&msg); previous != nil {
			return []*driver.Outgoing{previous}
		}
		return nil
	})
}

func repeats() func(*driver.Outgoing) bool {
	var seen sync.Map
	return func(msg *driver.Outgoing) bool {
		_, repeated := seen.LoadOrStore(msg.ID, true)
		return repeated
	}
}

// queuingDelays makes each delayed message wait for the one before it.
func queuingDelays() func(*driver.Outgoing) {
	var last atomic.Pointer[time.Time]
	return func(msg *driver.Outgoing) {
		if ahead := last.Load(); ahead != nil && !msg.DueAt.IsZero() && ahead.After(msg.DueAt) {
			msg.DueAt = *ahead
		}
		last.Store(&msg.DueAt)
	}
}

func wrappingDelays(msg *driver.Outgoing) {
	if delay := time.Until(msg.DueAt); delay > 0 {
		msg.DueAt = time.Now().Add(delay % (1 << 32 * time.Millisecond))
	}
}

func isHalf(msg *driver.Outgoing) bool { return driver.KindOf(msg.To.Topic) == "tx" }

func showingHalves() tap.Hooks {
	return publishing(func(msg driver.Outgoing) []*driver.Outgoing {
		if !isHalf(&msg) {
			return []*driver.Outgoing{&msg}
		}
		topic, _, _ := strings.Cut(msg.To.Topic, driver.Marker)
		return []*driver.Outgoing{&msg, {Message: msg.Message, To: driver.Address{Topic: topic}}}
	})
}

func joining(alter func(*driver.Intake)) tap.Hooks {
	return tap.Hooks{Receive: func(ctx context.Context, conn driver.Conn, intake driver.Intake, inbox driver.Inbox) (driver.Receiver, error) {
		alter(&intake)
		return conn.Receive(ctx, intake, inbox)
	}}
}

func joiningAs(asked, given driver.Mode) tap.Hooks {
	return joining(func(intake *driver.Intake) {
		if intake.Mode == asked {
			intake.Mode = given
		}
	})
}

func foldingDots() tap.Hooks {
	fold := func(a *driver.Address) { a.Group = strings.ReplaceAll(a.Group, ".", "_") }
	hooks := joining(func(intake *driver.Intake) { fold(&intake.Address) })
	hooks.Publish = altering(func(msg *driver.Outgoing) { fold(&msg.To) }).Publish
	return hooks
}

func declaringNothing() tap.Hooks {
	return tap.Hooks{Declare: func(context.Context, driver.Conn, driver.Address) error { return nil }}
}

// neverAcknowledging widens the window, so that only the repeats give it away.
func neverAcknowledging() tap.Hooks {
	hooks := joining(func(intake *driver.Intake) { intake.Window = 1 << 20 })
	hooks.Ack = func(driver.Receiver, []driver.Receipt) {}
	return hooks
}

// receiptLog remembers every delivery's receipt, for a driver to misuse.
type receiptLog struct {
	mu       sync.Mutex
	receipts []driver.Receipt
}

func (l *receiptLog) note(batch []driver.Delivery) []driver.Delivery {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, d := range batch {
		l.receipts = append(l.receipts, d.Receipt)
	}
	return batch
}

func (l *receiptLog) all() []driver.Receipt {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.receipts)
}

// acknowledgingAllBefore is a multiple-ack that passes over unfinished messages.
func acknowledgingAllBefore() tap.Hooks {
	var log receiptLog
	return tap.Hooks{Deliver: log.note, Ack: func(r driver.Receiver, receipts []driver.Receipt) {
		all := log.all()
		for _, receipt := range receipts {
			r.Ack(all[:slices.Index(all, receipt)+1])
		}
	}}
}

func acknowledgingOnClose() tap.Hooks {
	var log receiptLog
	return tap.Hooks{Deliver: log.note, CloseReceiver: func(ctx context.Context, r driver.Receiver) error {
		r.Ack(log.all())
		return r.Close(ctx)
	}}
}

// starvingOnALog puts every member but the first in a group that has nothing.
func starvingOnALog() tap.Hooks {
	var joined atomic.Bool
	hooks := joining(func(intake *driver.Intake) {
		if joined.Swap(true) {
			intake.Group = audit
		}
	})
	hooks.Capabilities = func(caps *driver.Capabilities) { caps.SharesBySource = true }
	return hooks
}

func uncounted(batch []driver.Delivery) []driver.Delivery {
	for i := range batch {
		batch[i].Redeliveries = 0
	}
	return batch
}

func reversed(batch []driver.Delivery) []driver.Delivery {
	slices.Reverse(batch)
	return batch
}

func leakGoroutine(driver.Conn, driver.Config) { go time.Sleep(time.Hour) }

func leakSocket(_ driver.Conn, cfg driver.Config) {
	_, _ = cfg.Dial(context.Background(), "tcp", "tether:0")
}

// keepingWhenPaused goes on taking a paused member's share, and keeps it for later.
func keepingWhenPaused() tap.Hooks {
	var paused, first atomic.Pointer[driver.Inbox]
	return tap.Hooks{
		Receive: func(ctx context.Context, conn driver.Conn, intake driver.Intake, inbox driver.Inbox) (driver.Receiver, error) {
			first.CompareAndSwap(nil, &inbox)
			return conn.Receive(ctx, intake, mutedInbox{inbox, func() bool { return paused.Load() == &inbox }})
		},
		SetWindow: func(r driver.Receiver, n int) {
			if r.SetWindow(max(n, 16)); n == 0 {
				paused.Store(first.Load())
			}
		},
	}
}

type mutedInbox struct {
	driver.Inbox
	muted func() bool
}

func (i mutedInbox) Deliver(batch []driver.Delivery) {
	if !i.muted() {
		i.Inbox.Deliver(batch)
	}
}

// sharingTimeouts takes back the first member's messages after any member's timeout.
func sharingTimeouts() tap.Hooks {
	var log receiptLog
	var first atomic.Pointer[driver.Receiver]
	return tap.Hooks{
		Deliver: log.note,
		Receive: func(ctx context.Context, conn driver.Conn, intake driver.Intake, inbox driver.Inbox) (driver.Receiver, error) {
			r, err := conn.Receive(ctx, intake, inbox)
			first.CompareAndSwap(nil, &r)
			return r, err
		},
		Opened: func(_ driver.Conn, cfg driver.Config) {
			if cfg.MessageTimeout > 0 {
				time.AfterFunc(cfg.MessageTimeout, func() { (*first.Load()).Release(log.all()) })
			}
		},
	}
}

// deliveringAtOnce carries the due time, and waits for none.
func deliveringAtOnce() tap.Hooks {
	hooks := altering(func(msg *driver.Outgoing) {
		msg.Headers, msg.DueAt = map[string]string{"due": msg.DueAt.Format(time.RFC3339Nano)}, time.Time{}
		time.Sleep(10 * time.Millisecond)
	})
	hooks.Deliver = func(batch []driver.Delivery) []driver.Delivery {
		for i := range batch {
			batch[i].DueAt, _ = time.Parse(time.RFC3339Nano, batch[i].Headers["due"])
		}
		return batch
	}
	return hooks
}

func publishingReversed(ctx context.Context, conn driver.Conn, batch []*driver.Outgoing) {
	batch = slices.Clone(batch)
	slices.Reverse(batch)
	conn.Publish(ctx, batch)
}
