package nats

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/mq/mq/driver"
)

// topic is where a topic's messages are.
//
// mq's own stream begins with limits retention, so that it keeps messages for the first
// group. That group switches it to interest retention, which removes what all have finished.
//
// A stream that somebody else made is never changed. mq's own stream then stands beside
// it, for retries and delays, and a group has a consumer on each.
type topic struct {
	name string
	layout
	own jetstream.Stream // nil until it is made

	plain       jetstream.Stream // nil if mq's own is the only one
	plainFilter string           // empty for the whole stream
}

// findTopic looks for a stream with the topic's name, and then for one with its subject.
// It creates nothing, and returns a topic also if there is neither.
func (a api) findTopic(ctx context.Context, name string) (*topic, error) {
	subject := a.subjectOf(name)
	t := &topic{name: name, layout: layout{stream: escape(subject), all: subject}}
	found, err := lookUp(ctx, a.js.Stream, t.stream)
	switch {
	case err == nil && isOurs(found):
		t.own = found
		return t, nil
	case isMissing(err) && !a.cfg.TraitsOf(name).Internal:
		var holder string
		if holder, err = a.js.StreamNameBySubject(ctx, subject); err == nil {
			found, err = lookUp(ctx, a.js.Stream, holder)
		}
		if err == nil && holder == t.stream && isOurs(found) { // it has just been made
			t.own = found
			return t, nil
		}
	}
	if err != nil {
		return t, ifFound(err)
	}

	t.plain = found
	if slices.ContainsFunc(found.CachedInfo().Config.Subjects, func(held string) bool { return overlap(held, subject) }) {
		t.plainFilter = subject
	}
	t.stream += sideSuffix
	t.all = t.internal("all")
	t.own, err = lookUp(ctx, a.js.Stream, t.stream)
	return t, ifFound(err)
}

// existingTopic is findTopic for a topic that must be there.
func (a api) existingTopic(ctx context.Context, name string) (*topic, error) {
	t, err := a.findTopic(ctx, name)
	if err == nil && t.own == nil && t.plain == nil {
		err = fmt.Errorf("%w: no stream has topic %s", driver.ErrNotFound, name)
	}
	return t, err
}

func isOurs(stream jetstream.Stream) bool {
	return stream.CachedInfo().Config.Metadata[metaLayout] != ""
}

func (a api) ownConfig(t *topic) jetstream.StreamConfig {
	cfg := jetstream.StreamConfig{
		Name: t.stream, Subjects: t.subjects(), Storage: jetstream.FileStorage, Replicas: a.replicas,
		AllowMsgSchedules: true, AllowRollup: true, AllowAtomicPublish: true, Metadata: map[string]string{metaLayout: layoutVersion},
	}
	if a.cfg.TraitsOf(t.name).NoGroups {
		cfg.Retention = jetstream.InterestPolicy
	}
	return cfg
}

// ensureOwn makes mq's own stream, if it is missing.
func (a api) ensureOwn(ctx context.Context, t *topic) (err error) {
	if t.own != nil {
		return nil
	}
	if !isLiteral(t.all) {
		return fmt.Errorf("%w: no stream holds %s, and mq makes none for a wildcard", driver.ErrInvalid, t.all)
	}
	cfg := a.ownConfig(t)
	tries := []int{3, 2, 1}
	if a.replicas > 0 {
		tries = []int{a.replicas}
	}
	for _, cfg.Replicas = range tries {
		t.own, err = a.js.CreateStream(ctx, cfg)
		if !hasTooManyReplicas(err) {
			break
		}
	}
	if errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) {
		if t.own, err = lookUp(ctx, a.js.Stream, t.stream); err == nil && !isOurs(t.own) {
			err = fmt.Errorf("%w: another client has just made stream %s", driver.ErrUnavailable, t.stream)
		}
	}
	return err
}

// hasTooManyReplicas is false where a server is merely away, which must not cost a stream
// a replica for good. One that has been away since the leader started is "miscellaneous".
func hasTooManyReplicas(err error) bool {
	if hasCode(err, codeNoPeers) {
		return !strings.Contains(err.Error(), "offline") && !strings.Contains(err.Error(), "miscellaneous")
	}
	return hasCode(err, codeNotClustered, codeNoLimitsForCopies)
}

func (t *topic) keeperConfig() jetstream.ConsumerConfig {
	return jetstream.ConsumerConfig{Durable: keeperName, FilterSubject: t.kept(), Description: "Keeps mq's delayed messages. Never read or delete it."}
}

// keepsBacklog reports whether mq's own stream has had no group yet.
func (t *topic) keepsBacklog() bool {
	return t.own.CachedInfo().Config.Retention == jetstream.LimitsPolicy
}

func (a api) setRetention(ctx context.Context, t *topic, policy jetstream.RetentionPolicy) error {
	cfg := t.own.CachedInfo().Config
	if cfg.Retention == policy {
		return nil
	}
	if policy == jetstream.InterestPolicy {
		if _, err := ensureConsumer(ctx, t.own, t.keeperConfig()); err != nil {
			return err
		}
	}
	cfg.Retention = policy
	_, err := a.js.UpdateStream(ctx, cfg)
	return err
}

// publishSubject is where a message for all groups goes that is not delayed.
func (t *topic) publishSubject() (string, error) {
	if t.plain == nil {
		return t.all, nil
	}
	cfg, subject := t.plain.CachedInfo().Config, t.plainFilter
	if subject == "" && len(cfg.Subjects) == 1 {
		subject = cfg.Subjects[0]
	}
	switch {
	case cfg.NoAck:
		return "", fmt.Errorf("%w: stream %s confirms nothing, as it has no_ack", driver.ErrUnsupported, cfg.Name)
	case !isLiteral(subject):
		return "", fmt.Errorf("%w: topic %s stands for many subjects of stream %s; publish to one of them", driver.ErrInvalid, t.name, cfg.Name)
	}
	return subject, nil
}

// plainConsumers lists the durable consumers of the plain stream.
func (t *topic) plainConsumers(ctx context.Context) (all []*jetstream.ConsumerInfo, err error) {
	list := t.plain.ListConsumers(ctx)
	for info := range list.Info() {
		if info.Config.Durable != "" {
			all = append(all, info)
		}
	}
	return all, list.Err()
}

// plainSuffix ends the names of the consumers that mq makes on the plain stream, whose
// other subjects may have groups of the same names.
func (t *topic) plainSuffix() string {
	if t.plainFilter == "" {
		return ""
	}
	return driver.Marker + "_" + escape(t.plainFilter)
}

// groupOf returns the group of this topic that a consumer of the plain stream is, or "".
// One that also reads other subjects is none.
func (t *topic) groupOf(c *jetstream.ConsumerInfo) string {
	name, filters := strings.TrimSuffix(c.Name, t.plainSuffix()), filtersOf(&c.Config)
	if len(filters) == 0 {
		filters = t.plain.CachedInfo().Config.Subjects
	}
	if strings.Contains(name, driver.Marker) || t.plainFilter != "" && !slices.Equal(filters, []string{t.plainFilter}) {
		return ""
	}
	return name
}

func (t *topic) plainGroups(ctx context.Context) (names []string, err error) {
	all, err := t.plainConsumers(ctx)
	for _, c := range all {
		if name := t.groupOf(c); name != "" {
			names = append(names, name)
		}
	}
	return names, err
}

func (t *topic) isReadBy(c *jetstream.ConsumerInfo) bool {
	filters := filtersOf(&c.Config)
	return t.plainFilter == "" || len(filters) == 0 || slices.ContainsFunc(filters, func(f string) bool { return overlap(f, t.plainFilter) })
}

// ownGroups lists the consumers of mq's own stream, but for those that mq has for itself.
func (t *topic) ownGroups(ctx context.Context) (names []string, err error) {
	list := t.own.ConsumerNames(ctx)
	for name := range list.Name() {
		if !strings.Contains(name, driver.Marker) {
			names = append(names, name)
		}
	}
	return names, list.Err()
}

func filtersOf(cfg *jetstream.ConsumerConfig) []string {
	if cfg.FilterSubject != "" {
		return []string{cfg.FilterSubject}
	}
	return cfg.FilterSubjects
}
