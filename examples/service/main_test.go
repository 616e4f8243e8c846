package main

import (
	"bufio"
	"context"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

func TestMain(m *testing.M) {
	if os.Getenv("MQ_TEST_BE_SERVICE") != "" {
		main()
		return
	}
	m.Run()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestServiceBillsAndStopsOnSIGTERM(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	url, topic := testbroker.URL(t, testbroker.NSQ), mq.Topic[order]{Name: "orders-" + mq.NewID()}
	service := exec.CommandContext(ctx, os.Args[0])
	service.Env = append(os.Environ(), "MQ_TEST_BE_SERVICE=1", "MQ_URL="+url, "TOPIC="+topic.Name, "LISTEN=127.0.0.1:0")
	stderr, err := service.StderrPipe()
	must(t, err)
	must(t, service.Start())
	lines := bufio.NewScanner(stderr)
	await := func(text string) (rest string) {
		for lines.Scan() {
			t.Log(lines.Text())
			if _, rest, found := strings.Cut(lines.Text(), text); found {
				return rest
			}
		}
		t.Fatalf("the service never said %q", text)
		return ""
	}

	response, err := http.Get(await("ready at "))
	must(t, err)
	must(t, response.Body.Close())
	if response.StatusCode != http.StatusOK {
		t.Errorf("the probe got %s", response.Status)
	}
	client, err := mq.Open(ctx, url)
	must(t, err)
	_, err = topic.Publish(ctx, client, order{ID: "o2", Cents: 500, Card: "flaky"})
	must(t, err)
	must(t, client.Close())
	await("billed o2 on attempt 2")

	must(t, service.Process.Signal(syscall.SIGTERM))
	await("stopped")
	must(t, service.Wait())
}

func TestNotReadyAfterShutdown(t *testing.T) {
	client, err := mq.Open(t.Context(), "mem://"+mq.NewID())
	must(t, err)
	sub, err := orders.Subscribe(t.Context(), client, "billing", bill)
	must(t, err)
	must(t, client.Close())
	probe := httptest.NewRecorder()
	if ready(sub)(probe, nil); probe.Code != http.StatusServiceUnavailable {
		t.Errorf("the probe got %d", probe.Code)
	}
}
