package contender

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"github.com/apache/rocketmq-client-go/v2/admin"

	"github.com/mq/mq"
)

// Sweep deletes the topics and queues that have the run's name in theirs, so
// that a broker is as quick for the last run as for the first.
func Sweep(ctx context.Context, cfg Config) error {
	switch scheme, _, _ := strings.Cut(cfg.URL, ":"); scheme {
	case "nsq":
		return sweepNSQ(ctx, cfg)
	case "amqp", "amqps":
		return sweepRabbit(ctx, cfg)
	case "rocketmq":
		return sweepRocket(ctx, cfg)
	case "nats":
		return sweepNATS(ctx, cfg)
	case "kafka":
		return sweepKafka(ctx, cfg)
	default:
		return nil
	}
}

// nsqdAPI calls the HTTP address in the URL, and decodes the reply if asked to.
func (e Endpoint) nsqdAPI(ctx context.Context, method, path string, reply any) error {
	u, err := url.Parse(e.URL)
	if err != nil {
		return err
	}
	host := strings.TrimPrefix(u.Query().Get("nsqd_http"), "http://")
	if host == "" {
		return errors.New("the NSQ URL needs ?nsqd_http=HOST:PORT, through which topics are created and deleted")
	}
	req, err := http.NewRequestWithContext(ctx, method, "http://"+host+path, nil)
	if err != nil {
		return err
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return err
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("nsqd %s: %s", path, resp.Status)
	}
	if reply == nil {
		return nil
	}
	return json.NewDecoder(resp.Body).Decode(reply)
}

func sweepNSQ(ctx context.Context, cfg Config) error {
	var stats struct {
		Topics []struct {
			Name string `json:"topic_name"`
		}
	}
	err := cfg.nsqdAPI(ctx, "GET", "/stats?format=json&include_mem=false", &stats)
	for _, topic := range stats.Topics {
		if strings.Contains(topic.Name, cfg.Name) {
			err = errors.Join(err, cfg.nsqdAPI(ctx, "POST", "/topic/delete?topic="+url.QueryEscape(topic.Name), nil))
		}
	}
	return err
}

// sweepRabbit asks mq what it would create, since AMQP cannot list queues. The
// peers' names are among those.
func sweepRabbit(ctx context.Context, cfg Config) error {
	planner, err := openMQ(ctx, Config{Endpoint: cfg.Endpoint})
	if err != nil {
		return err
	}
	needs := mq.Needs{Publish: cfg.Topics, ProducerGroups: []string{cfg.Name}}
	for _, topic := range cfg.Topics {
		need := mq.SubscriptionNeeds{Topic: topic, Group: group}
		if cfg.Ordered {
			need.Options = append(need.Options, mq.WithOrdering())
		}
		needs.Subscribe = append(needs.Subscribe, need)
	}
	resources, err := planner.client.Plan(ctx, needs)
	if err := errors.Join(err, planner.Close()); err != nil {
		return err
	}
	rabbit, err := dialRabbit(cfg)
	if err != nil {
		return err
	}
	ch, err := rabbit.conn.Channel()
	for _, r := range resources {
		switch {
		case err != nil || !strings.Contains(r.Name, cfg.Name):
		case r.Kind == "queue":
			_, err = ch.QueueDelete(r.Name, false, false, false)
		case r.Kind == "exchange":
			err = ch.ExchangeDelete(r.Name, false, false)
		}
	}
	return errors.Join(err, rabbit.Close())
}

func sweepRocket(ctx context.Context, cfg Config) error {
	servers, err := cfg.nameServers()
	if err != nil {
		return err
	}
	tool, err := admin.NewAdmin(admin.WithResolver(servers), admin.WithTls(cfg.CAFile != ""))
	if err != nil {
		return err
	}
	all, err := tool.FetchAllTopicList(ctx)
	if err != nil {
		return err
	}
	for _, topic := range all.TopicList {
		if strings.Contains(topic, cfg.Name) {
			err = errors.Join(err, tool.DeleteTopic(ctx, admin.WithTopicDelete(topic), admin.WithNameSrvAddr(servers.Resolve())))
		}
	}
	return errors.Join(err, tool.Close())
}
