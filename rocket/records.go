package rocket

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/mq/mq/rocket/internal/remoting"
)

// A name server forgets a broker as soon as it stops, so half a route looks whole.
// What must not depend on who is up goes in the name servers' key-value store,
// which they keep on disk and guard with no ACL. These are its namespaces.
const (
	// layouts has each topic's [layout].
	layouts = "mq-layout"
	// declarations has the mode of each group that exists, under the name of its own topic.
	declarations = "mq-group"
	// retirements is the operator's list of the brokers that will not come back.
	retirements = "mq-retired"
)

// record is a place in the name servers' store.
type record struct{ namespace, key string }

var retiredBrokers = record{retirements, "brokers"}

func (r record) fields() []remoting.Field {
	return []remoting.Field{remoting.Text("namespace", r.namespace), remoting.Text("key", r.key)}
}

// command is how an operator sets the record.
func (r record) command(value string) string {
	return fmt.Sprintf("mqadmin updateKvConfig -s %s -k '%s' -v '%s'", r.namespace, r.key, value)
}

// holding is what the name servers hold in one place. They do not copy from each other.
type holding struct {
	// values are sorted and distinct.
	values []string
	// lacking says that some name server has none, and could be given one.
	lacking bool
}

// recall reads a record. It finds nothing through the proxy, which has no store.
func (c *conn) recall(ctx context.Context, r record) (found holding, err error) {
	if c.proxied {
		return found, nil
	}
	replies, err := c.askNameServers(ctx, &remoting.Request{Code: remoting.GetValue, Fields: r.fields()},
		remoting.NotFound, remoting.NotSupported, remoting.NoPermission)
	for _, reply := range replies {
		if value := reply.Text("value"); value != "" {
			found.values = append(found.values, value)
		} else if !keepsNoRecords(reply.Err()) {
			found.lacking = true
		}
	}
	slices.Sort(found.values)
	found.values = slices.Compact(found.values)
	return found, explain(err, fmt.Sprintf("asking the name servers for %s %q", r.namespace, r.key))
}

// remember writes a record to every name server that is up.
func (c *conn) remember(ctx context.Context, r record, value string) error {
	_, err := c.askNameServers(ctx, &remoting.Request{Code: remoting.PutValue, Fields: append(r.fields(), remoting.Text("value", value))})
	if keepsNoRecords(err) {
		return nil
	}
	return explain(err, fmt.Sprintf("recording %s %q in the name servers", r.namespace, r.key))
}

// recallAll reads every record of a namespace, by key.
func (c *conn) recallAll(ctx context.Context, namespace string) (map[string]string, error) {
	replies, err := c.askNameServers(ctx, &remoting.Request{Code: remoting.ListValues, Fields: []remoting.Field{remoting.Text("namespace", namespace)}},
		remoting.NotFound, remoting.NotSupported, remoting.NoPermission)
	all := map[string]string{}
	for _, reply := range replies {
		if reply.Err() == nil {
			list, err := decodeJSON[struct{ Table map[string]string }](reply.Body)
			if err != nil {
				return nil, err
			}
			maps.Copy(all, list.Table)
		}
	}
	return all, err
}

// erase removes a record from every name server that is up.
func (c *conn) erase(ctx context.Context, r record) error {
	_, err := c.askNameServers(ctx, &remoting.Request{Code: remoting.DeleteValue, Fields: r.fields()}, remoting.NotSupported, remoting.NoPermission)
	return err
}

// keepsNoRecords reports whether a server, as a hosted one may, refuses the use of its store.
func keepsNoRecords(err error) bool {
	return remoting.Refused(err, remoting.NotSupported) || remoting.Refused(err, remoting.NoPermission)
}
