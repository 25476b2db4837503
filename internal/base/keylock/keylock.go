// Package keylock makes calls about one thing take turns. It never holds up those about another.
package keylock

import (
	"context"
	"slices"
	"sync"
)

// Locks is a lock for each key. Its zero value is ready.
type Locks[K comparable] struct {
	mu   sync.Mutex
	held map[K]chan struct{}
}

// Lock waits for all the keys at once, so that two callers cannot deadlock.
func (l *Locks[K]) Lock(ctx context.Context, keys ...K) (release func(), err error) {
	for {
		release, busy := l.Try(keys...)
		if busy == nil {
			return release, nil
		}
		select {
		case <-busy:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// Try takes all the keys, or returns a channel that closes when one that is held is released.
func (l *Locks[K]) Try(keys ...K) (release func(), busy <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if i := slices.IndexFunc(keys, func(key K) bool { return l.held[key] != nil }); i >= 0 {
		return nil, l.held[keys[i]]
	}
	if l.held == nil {
		l.held = map[K]chan struct{}{}
	}
	done := make(chan struct{})
	for _, key := range keys {
		l.held[key] = done
	}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		for _, key := range keys {
			delete(l.held, key)
		}
		close(done)
	}, nil
}
