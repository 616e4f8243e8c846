package testbroker

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// dockerAnswers ignores a remote engine, whose ports are not on our loopback.
func dockerAnswers(ctx context.Context) bool {
	endpoint, err := output(exec.CommandContext(ctx, "docker", "context", "inspect", "--format", "{{.Endpoints.docker.Host}}"))
	socket, isLocal := strings.CutPrefix(strings.TrimSpace(endpoint), "unix://")
	return err == nil && isLocal && exists(socket) && compose{}.run(ctx, "ls") == nil
}

// compose runs the services of docker-compose.yml, which bear our names.
type compose struct{}

// composeURLs has the ports that docker-compose.yml publishes.
var composeURLs = map[Name]string{
	NSQ:      "nsq://127.0.0.1:18150?nsqd_http=127.0.0.1:18151",
	Rabbit:   rabbitURL("amqp", "127.0.0.1:18672") + "?management=127.0.0.1:18673",
	Rocket:   "rocketmq://127.0.0.1:18876",
	NATS:     "nats://127.0.0.1:18222",
	Kafka:    "kafka://127.0.0.1:18092",
	Postgres: postgresURL("127.0.0.1:18432"),
	MariaDB:  mariaDBDSN("127.0.0.1:18306"),
}

func (compose) command(ctx context.Context, args ...string) *exec.Cmd {
	file := filepath.Join(sourceDir(), "..", "..", "docker-compose.yml")
	return exec.CommandContext(ctx, "docker", append([]string{"compose", "--file", file}, args...)...)
}

func (c compose) run(ctx context.Context, args ...string) error { return run(c.command(ctx, args...)) }

func (c compose) Start(ctx context.Context, name Name) error {
	cmd := c.command(ctx, "up", "--detach", "--wait", string(name))
	cmd.Stdout, cmd.Stderr = os.Stderr, os.Stderr // a first pull is slow, so show its progress
	return cmd.Run()
}

func (c compose) Stop(ctx context.Context, name Name) error { return c.run(ctx, "stop", string(name)) }

func (c compose) Kill(ctx context.Context, name Name) error { return c.run(ctx, "kill", string(name)) }

func (c compose) Remove(ctx context.Context, name Name) error {
	args := []string{"down", "--volumes", "--timeout", "0", string(name)}
	if name == Rocket {
		args = append(args, "namesrv")
	}
	return c.run(ctx, args...)
}

func (c compose) Running(ctx context.Context, name Name) (bool, error) {
	id, err := output(c.command(ctx, "ps", "--quiet", "--status", "running", string(name)))
	return strings.TrimSpace(id) != "", err
}

func (c compose) URL(ctx context.Context, name Name) (string, error) {
	id, err := output(c.command(ctx, "ps", "--quiet", "--all", string(name)))
	if strings.TrimSpace(id) == "" {
		return "", err
	}
	return composeURLs[name], nil
}
