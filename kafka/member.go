package kafka

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

const (
	// A member learns of a rebalance from a heartbeat, and one rebalance is often followed
	// by another: for eagerTime after each, it asks more often.
	heartbeatEvery, eagerHeartbeat = 500 * time.Millisecond, 50 * time.Millisecond
	eagerTime                      = time.Second

	// pauseAfter keeps a short backoff, or a shutdown, from costing a rebalance of its own.
	pauseAfter = 200 * time.Millisecond

	// minJoinWait outlasts the stock delay of a group's first rebalance.
	minJoinWait = 4 * time.Second
)

// The protocols that members offer. The coordinator admits only one that has one in common
// with the rest, which keeps out the other mode, and plain consumers.
var protocols = map[groupMode][]string{
	sharedMode: {"mq-shared"}, orderedMode: {"mq-ordered"}, openMode: {"mq-shared", "mq-ordered"},
}

// membershipState is a receiver's standing with its coordinator.
type membershipState struct {
	membership
	joining      bool
	claimedPause bool
	joinedAt     time.Time
	hurry        signal // for a heartbeat now

	// Past leaseEnd the coordinator may have given the partitions to another: a session after the
	// last heartbeat, or a rebalance timeout after stableAt, when none was under way.
	leaseEnd, stableAt time.Time
	leaseTimer         *time.Timer
}

// rebalanceTimeout is how long the coordinator waits for a member that heartbeats but does not
// join. It is well over a session, for which a rebalance waits if a member has died.
func (s *settings) rebalanceTimeout() time.Duration { return 2 * s.sessionTimeout }

func (r *receiver) persistWithCoordinator(ctx context.Context, step func(context.Context) error) bool {
	return r.persist(ctx, "the coordinator of "+groupID(r.intake.Address), func(err error) {
		if err == nil {
			r.outages.Add(-1)
		} else {
			r.outages.Add(1)
		}
	}, step)
}

func (r *receiver) keepJoined(ctx context.Context) {
	for r.persistWithCoordinator(ctx, r.join) && r.wakeJoin.wait(ctx, driverkit.Forever) {
		continue
	}
}

// join goes through rebalances until one has ended. The member serves its slots meanwhile.
func (r *receiver) join(ctx context.Context) error {
	for {
		// The answer may rightly take long, so a broken connection would show too late. The
		// coordinator takes a second request in place of the first.
		try, cancel := context.WithTimeout(ctx, max(r.conn.sessionTimeout/3, minJoinWait))
		err := r.rebalance(try)
		unanswered := errors.Is(err, context.DeadlineExceeded) && try.Err() != nil && ctx.Err() == nil
		cancel()
		switch {
		case unanswered: // the heartbeats report an outage
		case errors.Is(err, kerr.UnknownMemberID):
			r.mu.Lock()
			r.expelLocked()
			r.mu.Unlock()
		case errors.Is(err, kerr.InconsistentGroupProtocol):
			return errOtherMode
		case errors.Is(err, kerr.InvalidSessionTimeout):
			return driverkit.Classify(err, driver.ErrInvalid, "URL key session_timeout")
		case !isRebalancing(err) && !errors.Is(err, kerr.MemberIDRequired):
			return err
		}
	}
}

func (r *receiver) rebalance(ctx context.Context) error {
	g, join := r.joinRequest()
	joined, err := join.RequestWith(ctx, r.client)
	if err != nil {
		return err
	}
	err = kerr.ErrorForCode(joined.ErrorCode)
	r.mu.Lock()
	if err == nil {
		r.membership = membership{joined.MemberID, joined.Generation}
	} else if errors.Is(err, kerr.MemberIDRequired) {
		r.membership = membership{id: joined.MemberID}
	}
	r.mu.Unlock()
	if joined.MemberID != "" && (err == nil || errors.Is(err, kerr.MemberIDRequired)) {
		r.started.notify()
	}
	if err != nil {
		return err
	}

	sync, asked := kmsg.NewPtrSyncGroupRequest(), time.Now()
	sync.Group, sync.MemberID, sync.Generation = g.id, joined.MemberID, joined.Generation
	sync.ProtocolType, sync.Protocol = joined.ProtocolType, joined.Protocol
	if joined.LeaderID == joined.MemberID {
		sync.GroupAssignment = g.assign(joined.Members)
	}
	synced, err := sync.RequestWith(ctx, r.client)
	if err == nil {
		err = kerr.ErrorForCode(synced.ErrorCode)
	}
	if err != nil {
		return err
	}
	var assignment kmsg.ConsumerMemberAssignment
	var share []int
	if assignment.ReadFrom(synced.MemberAssignment) == nil {
		_ = json.Unmarshal(assignment.UserData, &share) // what cannot be read is no share
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	r.joining, r.joinedAt, r.stableAt = false, time.Now(), asked
	r.renewLeaseLocked(asked)
	r.assignLocked(share)
	for _, s := range []signal{r.assigned, r.wakeCommit, r.hurry} {
		s.notify()
	}
	return nil
}

func (r *receiver) joinRequest() (*group, *kmsg.JoinGroupRequest) {
	r.mu.Lock()
	defer r.mu.Unlock()
	select {
	case <-r.wakeJoin: // this request has all the news
	default:
	}
	r.joining, r.claimedPause = true, r.pausedLocked()
	mine := claim{Paused: r.claimedPause}
	var subscription kmsg.ConsumerMemberMetadata
	for _, t := range r.group.topics {
		mine.Slots, subscription.Topics = max(mine.Slots, t.width()), append(subscription.Topics, t.name)
	}
	// A busy slot is slow to move, and one that is on its way should not turn back.
	for _, s := range slices.SortedFunc(maps.Values(r.slots), func(a, b *slot) int {
		return cmp.Or(int(min(a.phase, draining)-min(b.phase, draining)), b.inFlight()-a.inFlight(), a.number-b.number)
	}) {
		mine.Held = append(mine.Held, s.number)
	}
	subscription.UserData, _ = json.Marshal(mine)

	join := kmsg.NewPtrJoinGroupRequest()
	join.Group, join.MemberID, join.ProtocolType = r.group.id, r.id, "consumer"
	join.SessionTimeoutMillis, join.RebalanceTimeoutMillis = int32(r.conn.sessionTimeout.Milliseconds()), int32(r.conn.rebalanceTimeout().Milliseconds())
	for _, name := range protocols[modeOf(r.intake)] {
		join.Protocols = append(join.Protocols, kmsg.JoinGroupRequestProtocol{Name: name, Metadata: subscription.AppendTo(nil)})
	}
	return r.group, join
}

func (r *receiver) pausedLocked() bool {
	return r.window == 0 && r.intake.Mode == driver.Shared && time.Since(r.idleSince) >= pauseAfter
}

// assign is the leader's part. It also lists each share's partitions, for Kafka's own tools.
func (g *group) assign(members []kmsg.JoinGroupResponseMember) (assignments []kmsg.SyncGroupRequestGroupAssignment) {
	claims := map[string]claim{}
	for _, m := range members {
		var subscription kmsg.ConsumerMemberMetadata
		var c claim
		if subscription.ReadFrom(m.ProtocolMetadata) == nil && json.Unmarshal(subscription.UserData, &c) == nil {
			claims[m.MemberID] = c
		}
	}
	shares := balance(claims)
	for _, m := range members {
		var assignment kmsg.ConsumerMemberAssignment
		assignment.UserData, _ = json.Marshal(shares[m.MemberID])
		for _, t := range g.topics {
			listed := kmsg.ConsumerMemberAssignmentTopic{Topic: t.name}
			for _, slot := range shares[m.MemberID] {
				listed.Partitions = append(listed.Partitions, t.partitionsIn(slot)...)
			}
			assignment.Topics = append(assignment.Topics, listed)
		}
		assignments = append(assignments, kmsg.SyncGroupRequestGroupAssignment{MemberID: m.MemberID, MemberAssignment: assignment.AppendTo(nil)})
	}
	return assignments
}

func (r *receiver) keepAlive(ctx context.Context) {
	for pause := eagerHeartbeat; r.hurry.wait(ctx, pause) && r.persistWithCoordinator(ctx, r.heartbeat); {
		r.mu.Lock()
		if pause = min(heartbeatEvery, r.conn.cfg.Heartbeat, r.conn.sessionTimeout/4); time.Since(r.joinedAt) < eagerTime {
			pause = eagerHeartbeat
		}
		if !r.closed && r.pausedLocked() != r.claimedPause {
			r.wakeJoin.notify()
		}
		r.mu.Unlock()
	}
}

func (r *receiver) heartbeat(ctx context.Context) error {
	r.mu.Lock()
	ask := kmsg.HeartbeatRequest{Group: r.group.id, MemberID: r.id, Generation: r.generation}
	as, wasJoining, asked := r.membership, r.joining, time.Now()
	r.mu.Unlock()
	if as.generation == 0 {
		return nil
	}
	answer, err := ask.RequestWith(ctx, r.client)
	if err == nil {
		err = kerr.ErrorForCode(answer.ErrorCode)
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.id != as.id:
	case err == nil:
		r.stableAt = asked
		r.renewLeaseLocked(asked)
	case errors.Is(err, kerr.RebalanceInProgress):
		r.renewLeaseLocked(asked)
	case errors.Is(err, kerr.UnknownMemberID):
		r.expelLocked()
		r.wakeJoin.notify()
	}
	if !isRebalancing(err) {
		return err
	}
	if !wasJoining && !r.joining && r.membership == as {
		r.wakeJoin.notify()
	}
	return nil
}

func (r *receiver) renewLeaseLocked(asked time.Time) {
	lapsed, end := time.Now().After(r.leaseEnd), asked.Add(r.conn.sessionTimeout)
	if givenUp := r.stableAt.Add(r.conn.rebalanceTimeout()); givenUp.Before(end) {
		end = givenUp
	}
	if r.closed || !end.After(r.leaseEnd) {
		return
	}
	r.stopLeaseLocked()
	r.leaseEnd, r.leaseTimer = end, time.AfterFunc(time.Until(end), func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.leaseEnd.Equal(end) && !r.closed {
			// What is finished stays known, since the membership outlasts an outage of the coordinator's own.
			for _, p := range r.partitions {
				r.loseLocked(p)
			}
		}
	})
	if lapsed {
		r.wakeMover.notify()
		r.deliverLocked()
	}
}

func (r *receiver) stopLeaseLocked() {
	if r.leaseTimer != nil {
		r.leaseTimer.Stop()
	}
}

// expelLocked forgets all, as another member may have had the partitions since.
func (r *receiver) expelLocked() {
	if len(r.slots) > 0 {
		id := r.group.id
		r.tasks.Go(func() {
			r.conn.cfg.Logger.Warn("mq: the group's coordinator gave this member up; joining again", "group", id)
		})
	}
	for _, p := range r.partitions {
		r.loseLocked(p)
	}
	for _, s := range r.slots {
		r.dropLocked(s)
	}
	r.membership = membership{}
	r.wakeCommit.notify()
}

func (r *receiver) leave(ctx context.Context) error {
	r.mu.Lock()
	ask := kmsg.LeaveGroupRequest{Group: r.group.id, MemberID: r.id, Members: []kmsg.LeaveGroupRequestMember{{MemberID: r.id}}}
	r.mu.Unlock()
	if ask.MemberID == "" {
		return nil
	}
	answer, err := ask.RequestWith(ctx, r.client)
	if err == nil && answer.ErrorCode != kerr.UnknownMemberID.Code {
		err = kerr.ErrorForCode(answer.ErrorCode)
	}
	return classify(err, "leave group "+ask.Group)
}
