// Package keylock makes calls about one thing take turns. It never holds up those about another.
package keylock

import (
	"context"
	"sync"
)

// Locks is a mutex for each key. The zero value is ready.
type Locks[K comparable] struct {
	mu sync.Mutex
	// held has a channel for each locked key, which is closed on release.
	held map[K]chan struct{}
}

// Lock waits until it has the key, or returns the error of ctx.
func (l *Locks[K]) Lock(ctx context.Context, key K) (unlock func(), err error) {
	for {
		released, taken := l.try(key)
		if taken {
			return func() {
				l.mu.Lock()
				defer l.mu.Unlock()
				delete(l.held, key)
				close(released)
			}, nil
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-released:
		}
	}
}

func (l *Locks[K]) try(key K) (released chan struct{}, taken bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if released, held := l.held[key]; held {
		return released, false
	}
	if l.held == nil {
		l.held = map[K]chan struct{}{}
	}
	l.held[key] = make(chan struct{})
	return l.held[key], true
}
