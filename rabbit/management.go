package rabbit

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

const managementPort, managementTLSPort = 15672, 15671

var errNoManagement = fmt.Errorf("%w: AMQP cannot list topics or groups; name them, or give the management plugin's address, as in ?management=HOST:%d",
	driver.ErrUnsupported, managementPort)

// parseManagement returns nil if the URL names no management plugin.
func parseManagement(cfg driver.Config) (*url.URL, error) {
	address := strings.TrimSpace(cfg.Params.Text("management"))
	if address == "" {
		return nil, nil
	}
	scheme, port := "http", managementPort
	if cfg.TLS != nil {
		scheme, port = "https", managementTLSPort
	}
	if !strings.Contains(address, "://") {
		host, path, _ := strings.Cut(address, "/")
		address = scheme + "://" + driver.WithPort(host, port) + "/" + path
	}
	u, err := url.Parse(address)
	if err != nil || u.Host == "" || u.User != nil || u.Scheme != scheme && u.Scheme != "https" {
		return nil, fmt.Errorf("%w: URL key management must be HOST, HOST:PORT or an %s:// URL with no account", driver.ErrInvalid, scheme)
	}
	return &url.URL{Scheme: u.Scheme, Host: u.Host, Path: strings.TrimSuffix(strings.TrimRight(u.Path, "/"), "/api")}, nil
}

// manage reads a kind of object of the virtual host from the management plugin.
func (c *conn) manage(ctx context.Context, kind, rest string, answer any) error {
	if c.management == nil {
		return errNoManagement
	}
	const doing = "RabbitMQ's management plugin"
	ctx, cancel := c.tasks.Bind(ctx)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, c.management.String()+"/api/"+kind+"/"+url.PathEscape(c.vhost)+rest, http.NoBody)
	if err != nil {
		return driverkit.Classify(err, driver.ErrInvalid, doing)
	}
	login, err := c.account(ctx)
	if err != nil {
		return err
	}
	request.SetBasicAuth(login.user, login.password.Reveal())
	secure := c.Config
	secure.TLS = cmp.Or(c.TLS, &tls.Config{}) // the plugin may have TLS where AMQP has none
	transport := http.Transport{DialContext: c.Dial, DialTLSContext: secure.DialTLS, DisableKeepAlives: true, ResponseHeaderTimeout: c.WriteTimeout}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return driverkit.Classify(err, driver.ErrUnavailable, doing)
	}
	defer func() { _ = response.Body.Close() }()
	switch status := response.StatusCode; {
	case status == http.StatusOK:
		return driverkit.Classify(json.NewDecoder(response.Body).Decode(answer), driver.ErrUnavailable, doing)
	case status == http.StatusUnauthorized, status == http.StatusForbidden:
		return fmt.Errorf("%w: %s needs a user with a password and the tag management", driver.ErrDenied, doing)
	case status < http.StatusInternalServerError:
		return fmt.Errorf("%w: %s answers %q at %s; check the URL key management", driver.ErrInvalid, doing, response.Status, request.URL.Path)
	}
	return fmt.Errorf("%w: %s answers %q", driver.ErrUnavailable, doing, response.Status)
}

// Topics knows a topic's exchange by its alternate.
func (c *conn) Topics(ctx context.Context) ([]string, error) {
	var exchanges []struct {
		Name      string
		Arguments struct {
			Alternate string `json:"alternate-exchange"`
		}
	}
	if err := c.manage(ctx, "exchanges", "?disable_stats=true", &exchanges); err != nil {
		return nil, err
	}
	topics := slices.AppendSeq(slices.Collect(maps.Keys(c.theirQueues)), maps.Keys(c.aliases))
	for _, e := range exchanges {
		if e.Arguments.Alternate == backlogName(e.Name) {
			topics = append(topics, strings.TrimPrefix(e.Name, "mq/topic/"))
		}
	}
	slices.Sort(topics)
	return slices.Compact(topics), nil
}

func (c *conn) Groups(ctx context.Context, topic string) (groups []string, err error) {
	var queues []struct{ Name string }
	if err := c.manage(ctx, "queues", "?disable_stats=true&columns=name", &queues); err != nil {
		return nil, err
	}
	p := c.topic(topic)
	if p.queue != "" {
		return nil, fmt.Errorf("%w: topic %q is an existing queue, which any group name reaches; name one", driver.ErrUnsupported, topic)
	}
	for _, q := range queues {
		if group, ok := strings.CutPrefix(q.Name, p.name+":"); ok {
			groups = append(groups, group)
		}
	}
	w, err := c.control.Get(ctx)
	if err == nil && groups == nil {
		err = w.Do(ctx, exchange{name: p.exchange}.find)
	}
	if missing(err) {
		return nil, fmt.Errorf("%w: topic %q", driver.ErrNotFound, topic)
	}
	return groups, classify(err)
}

// refine adds what only the management plugin knows, which may be a few seconds old.
func (c *conn) refine(ctx context.Context, queue string, stats *driver.Stats) error {
	var details struct {
		InFlight  *int64 `json:"messages_unacknowledged"`
		Consumers []struct {
			Channel json.RawMessage `json:"channel_details"`
		} `json:"consumer_details"`
	}
	if err := c.manage(ctx, "queues", "/"+url.PathEscape(queue), &details); err != nil {
		return err
	}
	channels := map[string]bool{}
	for _, consumer := range details.Consumers {
		channels[string(consumer.Channel)] = true
	}
	if len(channels) > 0 && stats.Members < 0 {
		stats.Members = int64(len(channels))
	}
	if details.InFlight != nil {
		stats.InFlight = *details.InFlight
	}
	return nil
}
