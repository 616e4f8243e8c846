//go:build unix

package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"io"
	"log/slog"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	_ "modernc.org/sqlite"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/origin"
	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/mqotel"
	"github.com/mq/mq/mqsql"
)

// exporter runs one until the test ends, and returns its host and port.
func (s *shell) exporter(names ...string) string {
	var stdout transcript
	interrupt, wait := s.start(process{stdout: &stdout}, append([]string{"exporter", "--listen", "127.0.0.1:0"}, names...)...)
	s.t.Cleanup(func() { interrupt(); wait().exits(exitOK) })
	eventually(s.t, "the exporter", func() bool { return stdout.String() != "" })
	return strings.Split(stdout.String(), "/")[2]
}

func get(t *testing.T, url string) []byte {
	t.Helper()
	response, err := http.Get(url)
	must(t, err)
	defer func() { _ = response.Body.Close() }()
	page, err := io.ReadAll(response.Body)
	must(t, err)
	equal(t, "status", response.StatusCode, http.StatusOK)
	return page
}

// secretTopicConn is the in-memory broker for an account that may not count one topic.
type secretTopicConn struct {
	driver.Conn
	driver.Inspector
	driver.Administrator
}

var registerSecretTopic = disguiseMem("secrettopic", func(conn driver.Conn) driver.Conn {
	return secretTopicConn{conn, conn.(driver.Inspector), conn.(driver.Administrator)}
})

func (c secretTopicConn) Groups(ctx context.Context, topic string) ([]string, error) {
	if topic == "secret" {
		return nil, mq.ErrDenied
	}
	return c.Inspector.Groups(ctx, topic)
}

func TestExporterServesBesideATopicThatItCannotCount(t *testing.T) {
	registerSecretTopic()
	s := memShell(t).group()
	must(t, s.client.EnsureGroup(t.Context(), "secret", "g"))
	s.url = strings.Replace(s.url, "mem", "secrettopic", 1)
	s.run("exporter", "secret", "--listen", "127.0.0.1:0").exits(exitDenied)
	page := get(t, "http://"+s.exporter()+"/metrics")
	if !regexp.MustCompile(`(?ms)^mq_group_ready\{.*^mq_stats_up\{messaging_destination_name="secret",[^\n]*\} 0$`).Match(page) {
		t.Errorf("got:\n%s", page)
	}
}

func TestExporter(t *testing.T) {
	s := memShell(t).group(numbered(3)...)
	s.run("exporter", "--help").exits(exitOK, `(default "127.0.0.1:9464")`)
	s.run("exporter", s.topic+"/h", "--listen", "127.0.0.1:0").exits(exitNotFound, `did you mean "g"`)
	s.run("exporter", "--listen", "9464").exits(exitUsage, "HOST:PORT")
	page := get(t, "http://"+s.exporter()+"/metrics")
	if !regexp.MustCompile(`(?m)^mq_group_ready\{messaging_consumer_group_name="g",messaging_destination_name="` + s.topic + `",.*\} 3$`).Match(page) {
		t.Errorf("no count in:\n%s", page)
	}
}

// troubledService serves the metrics of a program with an old outbox, a dead letter
// and a broker that has gone.
func troubledService(t *testing.T) (addr string) {
	metrics, meters, err := newPrometheusMeters()
	must(t, err)
	open := func(url string) *mq.Client {
		client, err := mq.Open(t.Context(), url, mqotel.Instrument(mqotel.WithMeterProvider(meters)), mq.WithLogger(slog.New(slog.DiscardHandler)))
		must(t, err)
		t.Cleanup(func() { _ = client.Close() })
		return client
	}
	reject := mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error { return d.Reject(nil) })

	client := open("mem://" + mq.NewID())
	for _, topic := range []string{"rejected", "healthy"} {
		_, err = client.Subscribe(t.Context(), topic, "g", reject)
		must(t, err)
	}
	_, err = client.Publish(t.Context(), "rejected", mq.Message{})
	must(t, err)

	nsqd := testbroker.StartNSQD(t)
	_, err = open(nsqd.URL).Subscribe(t.Context(), "cut-off", "g", reject)
	must(t, err)
	must(t, nsqd.Kill())

	db, err := sql.Open("sqlite", filepath.Join(t.TempDir(), "db"))
	must(t, err)
	t.Cleanup(func() { must(t, db.Close()) })
	must(t, mqsql.CreateTables(t.Context(), db, mqsql.SQLite))
	store, err := mqsql.Open(t.Context(), db, mqsql.SQLite)
	must(t, err)
	_, err = store.Enqueue(t.Context(), db, "orders", mq.Message{})
	must(t, err)
	_, err = db.Exec("UPDATE mq_outbox SET enqueued_at = enqueued_at - 3600000")
	must(t, err)
	t.Cleanup(mqotel.ObserveOutbox(store, "shop", mqotel.WithMeterProvider(meters)))

	server := httptest.NewServer(metrics)
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

// Each rule must hold for its trouble and for nothing else. One that has to hold for
// minutes before it fires is pending meanwhile, which is enough here.
func TestAlertRules(t *testing.T) {
	t.Parallel()
	const rules = "../../mqotel/alerts.yml"
	want := []string{
		"MQBacklogGrows abandoned", "MQBacklogIsOld abandoned", "MQCannotCount deleted", "MQDeadLettersWait failing",
		"MQGroupHasNoMembers abandoned", "MQNewDeadLetters rejected", "MQOutboxIsOld shop", "MQSubscriptionIsCutOff cut-off",
	}
	text, err := os.ReadFile(rules)
	must(t, err)
	equal(t, "rules", strings.Count(string(text), "- alert:"), len(want))

	s := memShell(t)
	on := func(topic string) *shell { s.topic = topic; return s }
	on("healthy").group()
	on("deleted").group()
	on("failing").group(numbered(1)...).deadLetter(1, "no")
	on("abandoned").group()
	anHourAgo := origin.With(t.Context(), origin.Origin{ID: "old", Timestamp: time.Now().Add(-time.Hour)})
	_, err = s.client.Publish(anHourAgo, s.topic, mq.Message{ID: "old"})
	must(t, err)
	s.group(numbered(1000)...)
	exporter := s.exporter("healthy", "deleted/g", "failing", "abandoned/g")
	must(t, s.client.DeleteGroup(t.Context(), "deleted", "g"))
	prometheus := testbroker.StartPrometheus(t, rules, exporter, troubledService(t))

	var got []string
	for deadline := time.Now().Add(45 * time.Second); !slices.Equal(got, want); time.Sleep(200 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("the alerts are %q, want %q", got, want)
		}
		s.group(mq.Message{})
		var reply struct {
			Data struct {
				Alerts []struct{ Labels, Annotations map[string]string }
			}
		}
		must(t, json.Unmarshal(get(t, "http://"+prometheus.Addr+"/api/v1/alerts"), &reply))
		active := map[string]bool{}
		for _, alert := range reply.Data.Alerts {
			active[alert.Labels["alertname"]+" "+alert.Labels["messaging_destination_name"]+alert.Labels["mq_outbox_name"]] = true
			if summary := alert.Annotations["summary"]; strings.Contains(summary, "<") {
				t.Fatalf("a summary's template failed: %s", summary)
			}
		}
		got = slices.Sorted(maps.Keys(active))
	}
}
