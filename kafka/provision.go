package kafka

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/mq/mq/driver"
)

// need is a topic or group of a plan, with what its user does there.
type need struct {
	topic      *topicSpec // nil for a group
	name       string     // Kafka's
	operations []kmsg.ACLOperation
}

func (c *conn) needsOf(ctx context.Context, usage driver.Usage) (needs []*need, err error) {
	add := func(spec *topicSpec, name string, operations ...kmsg.ACLOperation) {
		at := slices.IndexFunc(needs, func(n *need) bool { return n.name == name })
		if at < 0 {
			at, needs = len(needs), append(needs, &need{topic: spec, name: name})
		}
		all := slices.Concat(needs[at].operations, operations)
		slices.Sort(all)
		needs[at].operations = slices.Compact(all)
	}
	addTopic := func(spec topicSpec, operations ...kmsg.ACLOperation) (width int) {
		name := c.spellings(spec.name)[0]
		if found, failure := c.findTopic(ctx, spec); failure == nil {
			name, spec.partitions = found.name, len(found.leaders)
		} else if !isAny(failure, driver.ErrNotFound, driver.ErrDenied) {
			err = cmp.Or(err, failure)
		}
		if spec.trimmed && slices.Contains(operations, kmsg.ACLOperationRead) {
			operations = append(operations, kmsg.ACLOperationDelete)
		}
		add(&spec, name, append(operations, kmsg.ACLOperationDescribeConfigs)...)
		return spec.partitions - spec.rungs
	}

	for _, to := range usage.Publishes {
		if to = c.routeKey(to); to.Group == "" {
			addTopic(c.specOf(to.Topic), kmsg.ACLOperationWrite)
		} else {
			addTopic(retrySpec(to, c.partitions, c.batchLimit), kmsg.ACLOperationWrite)
		}
	}
	for _, intake := range usage.Receives {
		width := addTopic(c.specOf(intake.Topic), kmsg.ACLOperationRead)
		if intake.Mode == driver.Private {
			continue
		}
		own := c.specOf(intake.Topic)
		if !c.cfg.TraitsOf(intake.Topic).OneGroup {
			own = retrySpec(intake.Address, width, c.batchLimit)
		}
		addTopic(own, kmsg.ACLOperationRead, kmsg.ACLOperationWrite)
		add(nil, groupID(intake.Address), kmsg.ACLOperationRead)
	}
	return needs, err
}

func (c *conn) Plan(ctx context.Context, usage driver.Usage) (resources []driver.Resource, err error) {
	needs, err := c.needsOf(ctx, usage)
	if err != nil {
		return nil, err
	}
	var grants []driver.Resource
	for _, n := range needs {
		resource := driver.Resource{Kind: "group", Name: n.name, Detail: "without offsets it starts at the oldest message"}
		if n.topic != nil {
			resource.Kind, resource.Detail = "topic", fmt.Sprint("partitions=", n.topic.partitions)
			for _, setting := range slices.Sorted(maps.Keys(n.topic.configs)) {
				resource.Detail += " " + setting + "=" + n.topic.configs[setting]
			}
		}
		if resources = append(resources, resource); usage.User != "" {
			operations := strings.Trim(fmt.Sprint(n.operations), "[]")
			grants = append(grants, driver.Resource{Kind: "grant", Name: resource.Kind + " " + n.name, Detail: operations + " for " + principal(usage.User)})
		}
	}
	return append(resources, grants...), nil
}

func principal(user string) string { return "User:" + strings.TrimPrefix(user, "User:") }

func (c *conn) Provision(ctx context.Context, usage driver.Usage) error {
	for _, intake := range usage.Receives {
		if err := c.awaitElections(ctx, func() error { return c.provisionIntake(ctx, intake) }); err != nil {
			return err
		}
	}
	for _, to := range usage.Publishes {
		if _, err := c.openRoute(ctx, c.routeKey(to)); err != nil {
			return err
		}
	}
	if usage.User == "" {
		return nil
	}
	needs, err := c.needsOf(ctx, usage)
	if err != nil {
		return err
	}
	return c.grant(ctx, principal(usage.User), needs)
}

func (c *conn) provisionIntake(ctx context.Context, intake driver.Intake) error {
	mode := openMode
	switch intake.Mode {
	case driver.Private:
		_, err := c.ensureTopic(ctx, c.specOf(intake.Topic))
		return err
	case driver.Ordered:
		mode = orderedMode
	}
	g, err := c.declare(ctx, intake.Address, mode, time.Time{})
	if err != nil {
		return err
	}
	return c.ensureDeadLetters(ctx, intake.DeadLetters.Topic, g.topics[0])
}

func (c *conn) grant(ctx context.Context, principal string, needs []*need) error {
	var ask kmsg.CreateACLsRequest
	for _, n := range needs {
		for _, operation := range n.operations {
			acl := kmsg.CreateACLsRequestCreation{
				ResourceType: kmsg.ACLResourceTypeGroup, ResourceName: n.name, ResourcePatternType: kmsg.ACLResourcePatternTypeLiteral,
				Principal: principal, Host: "*", Operation: operation, PermissionType: kmsg.ACLPermissionTypeAllow,
			}
			if n.topic != nil {
				acl.ResourceType = kmsg.ACLResourceTypeTopic
			}
			ask.Creations = append(ask.Creations, acl)
		}
	}
	answer, err := ask.RequestWith(ctx, c.client)
	if err == nil {
		for _, result := range answer.Results {
			err = cmp.Or(err, refusal(result.ErrorCode, result.ErrorMessage))
		}
	}
	return classify(err, "grant rights to "+principal)
}
