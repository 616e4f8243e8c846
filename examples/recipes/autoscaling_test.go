package recipes_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/mq/mq"
)

func replicasFor(ctx context.Context, client *mq.Client, topic, group string, perReplica, most int64) (int64, error) {
	stats, err := client.Stats(ctx, topic, group)
	if err != nil {
		return 0, err
	}
	if stats[0].Ready < 0 {
		return 0, errors.New("the broker does not count this group")
	}
	work := stats[0].Ready + max(stats[0].InFlight, 0)
	return min(max((work+perReplica-1)/perReplica, 1), most), nil
}

func Example_autoscaling() {
	client := open()
	check(client.EnsureGroup(ctx, "orders", "billing"))
	must(client.PublishBatch(ctx, "orders", make([]mq.Message, 450)))
	fmt.Println(must(replicasFor(ctx, client, "orders", "billing", 100, 20)), "replicas")
	check(client.Close())
	// Output: 5 replicas
}
