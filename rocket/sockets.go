package rocket

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/wait"
	"github.com/mq/mq/rocket/internal/remoting"
)

const (
	// pooledSockets is how many a client's receivers spread over, on each broker. Each
	// has one goroutine to decode what is pulled.
	pooledSockets = 4
	// overtaking is how long a broker may take over a request after answering the next.
	overtaking = time.Second
)

// socketPool has the connections that receivers share. A broker lists one member of a
// group for each socket, so those of one group go on different ones.
type socketPool struct {
	mu      sync.Mutex
	sockets []*pooledSocket
}

type pooledSocket struct {
	link  *driverkit.Link[*session]
	users map[*registration]bool // under the pool's mutex
}

// registration is the use of a pooled socket, and once it has beaten, an entry in a
// group's list of members.
type registration struct {
	*session
	socket *pooledSocket
	// group is empty for one that will not be listed. changed is told when its list changes.
	group   string
	changed chan struct{}

	clientID string
	beaten   time.Time
	// unanswered says that a heartbeat may still be on its way.
	unanswered bool
}

// register finds a socket on which a member of a group can be listed.
func (b *broker) register(ctx context.Context, group string, changed chan struct{}) (*registration, error) {
	reg := &registration{group: group, changed: changed}
	b.pool.add(b, reg)
	var err error
	if reg.session, err = reg.socket.link.Get(ctx); err != nil {
		b.pool.remove(reg)
		return nil, explain(err, "connecting to broker "+b.name)
	}
	return reg, nil
}

func (p *socketPool) add(b *broker, reg *registration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	// The proxy drops a small reply that meets a large one, so nothing is shared there.
	if len(p.sockets) >= pooledSockets && !b.client.proxied {
		for _, socket := range p.sockets {
			if !socket.listsLocked(reg.group) && (reg.socket == nil || len(socket.users) < len(reg.socket.users)) {
				reg.socket = socket
			}
		}
	}
	if reg.socket == nil {
		socket := &pooledSocket{users: map[*registration]bool{}}
		socket.link = driverkit.NewLink(func(ctx context.Context) (*session, error) {
			return b.dial(ctx, func(notice *remoting.Command) { p.announce(socket, notice.Text(string(consumer))) })
		})
		reg.socket, p.sockets = socket, append(p.sockets, socket)
	}
	reg.socket.users[reg] = true
}

func (s *pooledSocket) listsLocked(group string) bool {
	for user := range s.users {
		if group != "" && user.group == group {
			return true
		}
	}
	return false
}

func (p *socketPool) announce(socket *pooledSocket, group string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for user := range socket.users {
		if user.group == group {
			wait.Notify(user.changed)
		}
	}
}

// remove closes a socket after its last user.
func (p *socketPool) remove(reg *registration) {
	p.mu.Lock()
	delete(reg.socket.users, reg)
	unused := len(reg.socket.users) == 0
	if unused {
		p.sockets = slices.DeleteFunc(p.sockets, func(other *pooledSocket) bool { return other == reg.socket })
	}
	p.mu.Unlock()
	if unused {
		_ = reg.socket.link.Close()
	}
}

// beat lists the registration under an ID, or keeps it listed.
func (reg *registration) beat(ctx context.Context, clientID string) error {
	if clientID != reg.clientID { // the others are told only of a socket that comes or goes
		if err := reg.unlist(ctx); err != nil {
			return err
		}
	}
	if time.Since(reg.beaten) < memberHeartbeat {
		return nil
	}
	err := reg.heartbeat(ctx, consumer, reg.group, clientID)
	if !remoting.Refused(err, remoting.NoPermission) { // then leaving would be refused too
		reg.clientID = clientID
	}
	if _, refused := errors.AsType[*remoting.Refusal](err); err == nil {
		reg.beaten = time.Now()
	} else if !refused {
		reg.unanswered = true
	}
	return err
}

func (reg *registration) unlist(ctx context.Context) error {
	if reg == nil || reg.clientID == "" {
		return nil
	}
	reg.beaten = time.Time{}
	err := reg.unregister(ctx, reg.group, reg.clientID)
	if err == nil && !reg.unanswered {
		reg.clientID = ""
	}
	return err
}

// release ends the registration without waiting for the broker. Where the socket
// stays open for others, and the entry cannot be taken off the list, it breaks that.
func (reg *registration) release() {
	if reg == nil {
		return
	}
	pool, tasks := &reg.broker.pool, reg.broker.client.tasks
	pool.mu.Lock()
	alone := len(reg.socket.users) == 1
	if alone { // so that nobody joins it before it closes
		pool.sockets = slices.DeleteFunc(pool.sockets, func(other *pooledSocket) bool { return other == reg.socket })
	}
	pool.mu.Unlock()
	if alone || reg.clientID == "" || !tasks.Go(func() {
		defer pool.remove(reg)
		if reg.unanswered {
			_ = driverkit.Sleep(tasks.Context(), overtaking)
		}
		if err := reg.unlist(tasks.Context()); err != nil {
			reg.Break(err)
		}
	}) {
		pool.remove(reg)
	}
}
