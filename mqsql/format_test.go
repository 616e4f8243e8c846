package mqsql_test

import (
	"context"
	"database/sql"
	"reflect"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/mqsql"
)

// Rows outlive the program that wrote them, so these are version 1's for good.
// SQLite stands for all, since the dialects store the same bytes.
var sqlite = []mqsql.Dialect{mqsql.SQLite}

func TestOutboxFormat(t *testing.T) {
	on(t, sqlite, func(r *rig) {
		due := time.UnixMilli(time.Now().Add(time.Hour).UnixMilli())
		msg := mq.Message{ID: "id", Key: "key", Tag: "tag", Headers: map[string]string{"b": "\x00é", "a": ""}, Body: []byte{0, 255}, DeliverAt: due}
		r.enqueue("orders", msg)

		var got string
		var deliverAt int64
		r.must(r.db.QueryRow(`SELECT concat_ws(' ', seq, hold, topic, message_id, message_key, tag, headers, hex(body)), deliver_at FROM mq_outbox`).Scan(&got, &deliverAt))
		if want := `1 0 orders id key tag {"a":"","b":"\u0000é"} 00FF`; got != want || deliverAt != due.UnixMilli() {
			r.Errorf("stored %s, due at %d; want %s, due at %d", got, deliverAt, want, due.UnixMilli())
		}

		r.exec(`INSERT INTO mq_holds VALUES (1, CAST('orders/key' AS BLOB), 1, 3, 0, x'')`)
		p := &recorder{}
		r.relay(r.store, p)
		r.awaitOutbox(0)
		if got := p.messages(); !reflect.DeepEqual(got, []mq.Message{msg}) {
			r.Errorf("published %+v", got)
		}
	})
}

func TestExpiryFormat(t *testing.T) {
	on(t, sqlite, func(r *rig) {
		msg := mq.Message{ID: "id", Headers: map[string]string{"a": "b"}, Body: []byte("x"), ExpiresAt: time.Date(2100, 1, 2, 3, 4, 5, 6, time.UTC)}
		r.enqueue("orders", msg)
		r.wantCount(`mq_outbox WHERE CAST(headers AS TEXT) = '{"a":"b","mq-expires":"2100-01-02T03:04:05.000000006Z"}'`, 1)

		p := &recorder{}
		r.relay(r.store, p)
		r.awaitOutbox(0)
		if got := p.messages(); !reflect.DeepEqual(got, []mq.Message{msg}) {
			r.Errorf("published %+v", got)
		}
	})
}

func TestHoldFormat(t *testing.T) {
	on(t, sqlite, func(r *rig) {
		r.enqueue("orders", mq.Message{Key: "key"}, mq.Message{})
		r.relay(r.store, &recorder{before: func(context.Context, mq.Message) error { return mq.ErrDenied }})
		r.eventually("both are held", func() bool { return r.count("mq_outbox WHERE hold = seq") == 2 })
		r.wantCount("mq_holds WHERE id = seq AND CAST(lane AS TEXT) IN ('orders/key', '#2')", 2)
	})
}

func TestInboxFormat(t *testing.T) {
	on(t, sqlite, func(r *rig) {
		r.exec(`INSERT INTO mq_inbox VALUES (CAST('orders/billing/order-1' AS BLOB), 4102444800000)`)
		r.must(r.store.Inbox(func(context.Context, *sql.Tx, *mq.Delivery) error {
			r.Error("a recorded message was handled again")
			return nil
		}).HandleMessage(r.Context(), delivery("billing", "order-1")))
	})
}

func TestFenceFormat(t *testing.T) {
	on(t, sqlite, func(r *rig) {
		const id = "sql-1800000000000-0123456789abcdef0123456789abcdef"
		r.exec(`INSERT INTO mq_fences VALUES (CAST('` + id + `' AS BLOB), 1800000000000, 'commit')`)
		r.wantState(mq.Message{ID: id}, mq.TxCommit)
		r.wantState(mq.Message{ID: "order-1", Headers: map[string]string{"mqsql-fence": id}}, mq.TxCommit)

		const forOrders = "sql-1800000000000-00000001e52ffdee0123456789abcdef"
		r.exec(`INSERT INTO mq_fences VALUES (CAST('` + forOrders + `' AS BLOB), 1800000000000, 'commit')`)
		r.wantState(mq.Message{ID: forOrders}, mq.TxCommit)

		const token = "sql-01800000000000-00000001e52ffdee0123456789abcdef"
		r.exec(`INSERT INTO mq_fences VALUES (CAST('` + token + `' AS BLOB), 1800000000000, 'commit')`)
		if state, err := r.store.Check(r.Context(), &mq.Prepared{Message: mq.Message{ID: "order-1"}, Topic: "orders", Token: token}); state != mq.TxCommit {
			r.Errorf("Check = %v, %v", state, err)
		}
	})
}
