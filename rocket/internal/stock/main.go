// Command stock is Apache's own Go client at the other end of the driver's tests.
// It runs apart because it leaves goroutines behind and fails the race detector.
//
//	stock NAMESERVER NAMESPACE TOPIC        sends the messages on its input
//	stock NAMESERVER NAMESPACE TOPIC GROUP  prints those it receives, until its input ends
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"sync"
	"time"

	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
	"github.com/apache/rocketmq-client-go/v2/rlog"
)

// message is one line of JSON.
type message struct {
	ID         string
	Queue      int
	Flag       int32
	Compressed bool
	// Ask makes it a request, whose reply is printed.
	Ask        bool
	Properties map[string]string
	Body       []byte
}

func main() {
	rlog.SetLogLevel("fatal")
	var err error
	switch args := os.Args[1:]; len(args) {
	case 3:
		err = send(resolver(args[0]), args[1], args[2])
	case 4:
		err = receive(resolver(args[0]), args[1], args[2], args[3])
	default:
		err = errors.New("usage: stock NAMESERVER NAMESPACE TOPIC [GROUP]")
	}
	if err != nil {
		log.Fatal(err)
	}
}

// resolver must always be given, or the client asks a host on the internet.
func resolver(addr string) primitive.NsResolver {
	return primitive.NewPassthroughResolver([]string{addr})
}

func send(servers primitive.NsResolver, namespace, topic string) error {
	p, err := producer.NewDefaultProducer(producer.WithNsResolver(servers), producer.WithNamespace(namespace),
		producer.WithQueueSelector(producer.NewHashQueueSelector()), producer.WithSendMsgTimeout(30*time.Second))
	if err == nil {
		err = p.Start()
	}
	for in := json.NewDecoder(os.Stdin); err == nil && in.More(); {
		var m message
		if err := in.Decode(&m); err != nil {
			return err
		}
		out := primitive.NewMessage(topic, m.Body)
		for name, value := range m.Properties {
			out.WithProperty(name, value)
		}
		if out.Flag = m.Flag; m.Ask {
			err = ask(p.Request, out)
			continue
		}
		var result *primitive.SendResult
		if result, err = p.SendSync(context.Background(), out); err == nil && result.Status != primitive.SendOK {
			err = fmt.Errorf("not stored: %v", result)
		}
	}
	return err
}

// ask tries again until the first heartbeat, before which a broker knows no way back.
func ask(request func(context.Context, time.Duration, *primitive.Message) (*primitive.Message, error), out *primitive.Message) (err error) {
	for range 30 {
		var reply *primitive.Message
		if reply, err = request(context.Background(), 2*time.Second, out); err == nil {
			_, err = os.Stdout.Write(reply.Body)
			break
		}
	}
	return err
}

func receive(servers primitive.NsResolver, namespace, topic, group string) error {
	c, err := consumer.NewPushConsumer(consumer.WithNsResolver(servers), consumer.WithNamespace(namespace),
		consumer.WithGroupName(group), consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset))
	if err != nil {
		return err
	}
	var printing sync.Mutex
	out := json.NewEncoder(os.Stdout)
	err = c.Subscribe(topic, consumer.MessageSelector{}, func(_ context.Context, batch ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
		printing.Lock()
		defer printing.Unlock()
		for _, m := range batch {
			if err := out.Encode(message{m.MsgId, m.Queue.QueueId, m.Flag, m.SysFlag&primitive.FlagCompressed != 0, false, m.GetProperties(), m.Body}); err != nil {
				return consumer.ConsumeRetryLater, err
			}
		}
		return consumer.ConsumeSuccess, nil
	})
	if err == nil {
		err = c.Start()
	}
	if err != nil {
		return err
	}
	if _, err := io.Copy(io.Discard, os.Stdin); err != nil {
		return err
	}
	return c.Shutdown()
}
