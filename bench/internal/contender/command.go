package contender

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
)

// command runs cmd/mq, with one body on each line of its input or output.
type command struct {
	Config
	stop    context.CancelFunc
	stopped chan struct{}
}

func (c *command) prepare(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, c.Command, args...)
	cmd.Env = append(os.Environ(), "MQ_URL="+c.URL)
	return cmd
}

// Declare leaves the topology to the loader.
func (c *command) Declare(context.Context) error { return nil }

func (c *command) Publish(ctx context.Context, topic string, m Message) error {
	return c.PublishBatch(ctx, topic, []Message{m})
}

func (c *command) PublishBatch(ctx context.Context, topic string, batch []Message) error {
	lines := bytes.NewBuffer(make([]byte, 0, len(batch)*(len(batch[0].Body)+1)))
	for _, m := range batch {
		lines.Write(m.Body)
		lines.WriteByte('\n')
	}
	cmd := c.prepare(ctx, "pub", topic)
	cmd.Stdin = lines
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("mq pub: %w: %s", err, output)
	}
	return nil
}

func (c *command) Subscribe(ctx context.Context, h Handler) error {
	ctx, stop := context.WithCancel(ctx)
	cmd := c.prepare(ctx, "sub", c.Topics[0], group, "--create")
	cmd.Stderr = os.Stderr
	output, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		stop()
		return err
	}
	c.stop, c.stopped = stop, make(chan struct{})
	go func() {
		defer close(c.stopped)
		lines := bufio.NewScanner(output)
		lines.Buffer(make([]byte, 64<<10), 1<<20)
		for lines.Scan() {
			h(lines.Bytes())
		}
		_ = cmd.Wait() // it is killed; an earlier end shows as messages that never arrive
	}()
	return nil
}

func (c *command) Close() error {
	if c.stop != nil {
		c.stop()
		<-c.stopped
	}
	return nil
}
