package mqsql_test

import (
	"context"
	"database/sql"
	"net"
	"regexp"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/faultnet"
	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/mqsql"
)

// lingering is a socket whose close never reaches the server.
type lingering struct{ net.Conn }

func (c lingering) Close() error { return c.SetDeadline(time.Now()) }

// tapped is a socket that shows each write to a test before it goes out.
type tapped struct {
	net.Conn
	tap func([]byte)
}

func (c tapped) Write(p []byte) (int, error) {
	c.tap(p)
	return c.Conn.Write(p)
}

// silencedAt returns a store whose sockets all fall silent just before it first sends
// what matches pattern. New ones work if the network heals.
func (r *rig) silencedAt(pattern string, heals bool) (store *mqsql.Store, network *faultnet.Network, silenced <-chan bool) {
	sockets, struck := make(chan net.Conn, 1000), make(chan bool, 1)
	network = faultnet.New(func(ctx context.Context, kind, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, kind, address)
		if err == nil {
			sockets <- conn
		}
		return lingering{conn}, err
	})
	trigger := regexp.MustCompile("(?i)" + pattern)
	var once atomic.Bool
	dial := func(ctx context.Context, kind, address string) (net.Conn, error) {
		conn, err := network.Dial(ctx, kind, address)
		if err != nil {
			return nil, err
		}
		return tapped{conn, func(p []byte) {
			if trigger.Match(p) && !once.Swap(true) {
				if network.Inject(faultnet.BlackHole); heals {
					network.Heal()
				}
				struck <- true
			}
		}}, nil
	}

	db := r.dialling(dial)
	r.Cleanup(func() {
		network.Inject(faultnet.Refuse)
		for len(sockets) > 0 {
			_ = (<-sockets).Close()
		}
		_ = db.Close()
	})
	store, err := mqsql.Open(r.Context(), db, r.dialect, r.options(mqsql.WithRelayLease(time.Second))...)
	r.must(err)
	return store, network, struck
}

// dialling returns another pool on the rig's server, with its statements in plain text.
func (r *rig) dialling(dial func(ctx context.Context, network, address string) (net.Conn, error)) *sql.DB {
	if r.dialect == mqsql.Postgres {
		config, err := pgx.ParseConfig(testbroker.URL(r, testbroker.Postgres))
		r.must(err)
		config.DialFunc, config.TLSConfig, config.Fallbacks = dial, nil, nil
		return stdlib.OpenDB(*config)
	}
	config, err := mysql.ParseDSN(testbroker.URL(r, testbroker.MariaDB))
	r.must(err)
	config.DialFunc, config.Logger = dial, &mysql.NopLogger{}
	connector, err := mysql.NewConnector(config)
	r.must(err)
	return sql.OpenDB(connector)
}

func TestAStandbyTakesOverFromAHostThatVanishesWithTheLock(t *testing.T) {
	on(t, servers, func(r *rig) {
		r.enqueue("orders", mq.Message{ID: "1"})
		vanishing, network, vanished := r.silencedAt("DELETE", false)
		r.relay(vanishing, &recorder{})
		receive(r, vanished)
		defer network.Cut() // so that it can stop at once
		defer network.Heal()

		standby := &recorder{}
		r.relay(r.store, standby)
		r.awaitOutbox(0)
		r.wantIDs(standby, "", "1")
	})
}

func TestARelayGivesUpAStatementThatHangs(t *testing.T) {
	t.Parallel()
	for step, pattern := range map[string]string{"win": "relay_until <", "read": `LENGTH\(body`, "record": "DELETE", "commit": `COMMIT\b`} {
		t.Run(step, func(t *testing.T) {
			on(t, servers, func(r *rig) {
				r.enqueue("orders", mq.Message{ID: "1"})
				store, _, silenced := r.silencedAt(pattern, true)
				r.relay(store, &recorder{})
				receive(r, silenced)
				r.awaitOutbox(0)
			})
		})
	}
}

func TestTheUsersConnectionsKeepTheirTimeouts(t *testing.T) {
	on(t, servers, func(r *rig) {
		r.db.SetMaxOpenConns(1)
		set, show := "SET idle_in_transaction_session_timeout = 4321", "SHOW idle_in_transaction_session_timeout"
		if r.dialect == mqsql.MySQL {
			set, show = "SET SESSION wait_timeout = 4321", "SELECT CONCAT(@@SESSION.wait_timeout, 'ms')"
		}
		r.exec(set)
		r.enqueue("orders", mq.Message{})
		r.relay(r.store, &recorder{})
		r.awaitOutbox(0)
		var got string
		if r.must(r.db.QueryRow(show).Scan(&got)); got != "4321ms" {
			r.Errorf("the timeout became %s", got)
		}
	})
}
