// Package list is a linked list whose nodes live inside their values, so that
// joining and leaving a list allocates nothing.
package list

import "iter"

// Node is a place in at most one list. The zero value is in none.
type Node[T any] struct {
	prev, next *Node[T]
	list       *List[T]
	value      *T
}

// List is a queue from which any node can be taken. The zero value is empty.
type List[T any] struct {
	front, back *Node[T]
	length      int
}

// Len counts the nodes.
func (l *List[T]) Len() int { return l.length }

// Front returns the oldest value, or nil.
func (l *List[T]) Front() *T {
	if l.front == nil {
		return nil
	}
	return l.front.value
}

// Push moves n, a part of value, to the back of l.
func (l *List[T]) Push(n *Node[T], value *T) {
	n.Unlink()
	n.prev, n.list, n.value = l.back, l, value
	if l.back == nil {
		l.front = n
	} else {
		l.back.next = n
	}
	l.back = n
	l.length++
}

// PushFront moves n, a part of value, to the front of l.
func (l *List[T]) PushFront(n *Node[T], value *T) {
	n.Unlink()
	n.next, n.list, n.value = l.front, l, value
	if l.front == nil {
		l.back = n
	} else {
		l.front.prev = n
	}
	l.front = n
	l.length++
}

// All yields the values from the front. The loop may unlink the one it is at.
func (l *List[T]) All() iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for n := l.front; n != nil; {
			next := n.next
			if !yield(n.value) {
				return
			}
			n = next
		}
	}
}

// Linked reports whether n is in a list.
func (n *Node[T]) Linked() bool { return n.list != nil }

// Unlink takes n out of its list, if it is in one.
func (n *Node[T]) Unlink() {
	l := n.list
	if l == nil {
		return
	}
	if n.prev == nil {
		l.front = n.next
	} else {
		n.prev.next = n.next
	}
	if n.next == nil {
		l.back = n.prev
	} else {
		n.next.prev = n.prev
	}
	n.prev, n.next, n.list = nil, nil, nil
	l.length--
}
