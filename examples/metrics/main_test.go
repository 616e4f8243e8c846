package main

import (
	"context"
	"io"
	"net"
	"net/http"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/mq/mq"
)

func TestScrape(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	ctx, stop := context.WithCancel(t.Context())
	ended := make(chan error)
	go func() { ended <- run(ctx, "mem://"+mq.NewID(), listener) }()
	defer func() {
		stop()
		if err := <-ended; err != nil {
			t.Error(err)
		}
	}()

	const topic, positive = `\{.*messaging_destination_name="metered-orders".*\} `, `[1-9]`
	missing := []string{
		"messaging_client_sent_messages_total" + topic + positive,
		"messaging_client_operation_duration_seconds_count" + topic + positive,
		"messaging_client_consumed_messages_total" + topic + positive,
		"messaging_process_duration_seconds_count" + topic + positive,
		"mq_retries_total" + topic + positive,
		"mq_dead_letters_total" + topic + positive,
		"mq_delay_lateness_seconds_count" + topic + positive,
		"mq_message_age_seconds_count" + topic + positive,
		"mq_subscriptions" + topic + positive,
		"mq_in_flight" + topic,
		"mq_unconfirmed" + topic,
	}
	for deadline := time.Now().Add(30 * time.Second); len(missing) > 0; time.Sleep(50 * time.Millisecond) {
		page := scrape(t, "http://"+listener.Addr().String()+"/metrics")
		missing = slices.DeleteFunc(missing, func(line string) bool { return regexp.MustCompile("(?m)^" + line).Match(page) })
		if time.Now().After(deadline) {
			t.Fatalf("no line matches %q in:\n%s", missing, page)
		}
	}
}

func scrape(t *testing.T, url string) []byte {
	t.Helper()
	response, err := (&http.Client{Timeout: 30 * time.Second}).Get(url)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = response.Body.Close() }()
	page, err := io.ReadAll(response.Body)
	if err != nil || response.StatusCode != http.StatusOK {
		t.Fatalf("%s, %v: %s", response.Status, err, page)
	}
	return page
}
