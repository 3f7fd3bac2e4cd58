package async

import (
	"fmt"
	"sync"
	"time"
)

// PrefetchMaxAge is how long after the work was started its result may still be used.
const PrefetchMaxAge = 250 * time.Millisecond

// Prefetch starts work before its result is needed, and keeps the result by key. Its zero value is ready to use.
type Prefetch[T any] struct {
	mu   sync.Mutex
	jobs map[string]*job[T]
}

type job[T any] struct {
	started time.Time
	done    chan struct{}
	value   T
	err     error
}

// Start runs do in the background, and replaces any earlier work with the same key. Nothing cancels do, so it must return by itself.
func (p *Prefetch[T]) Start(key string, do func() (T, error)) {
	j := &job[T]{started: time.Now(), done: make(chan struct{})}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.jobs == nil {
		p.jobs = map[string]*job[T]{}
	}
	p.jobs[key] = j
	go func() {
		defer close(j.done)
		defer time.AfterFunc(PrefetchMaxAge, func() { p.forget(key, j) })
		defer func() {
			// A recover in the caller would not catch a panic in this goroutine.
			if r := recover(); r != nil {
				j.err = fmt.Errorf("panic: %v", r)
			}
		}()
		j.value, j.err = do()
	}()
}

func (p *Prefetch[T]) forget(key string, j *job[T]) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.jobs[key] == j {
		delete(p.jobs, key)
	}
}

// IsFresh reports whether [Prefetch.Take] would now use the result of earlier work with this key.
func (p *Prefetch[T]) IsFresh(key string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.jobs[key].isFresh()
}

func (j *job[T]) isFresh() bool { return j != nil && time.Since(j.started) <= PrefetchMaxAge }

// Discard drops the result of the work with this key, without waiting for the work to finish.
func (p *Prefetch[T]) Discard(key string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.jobs, key)
}

// Take waits for the most recent work with this key, and returns its result. Only one caller gets that result. If there is
// no such work, or it is older than [PrefetchMaxAge], Take calls fallback instead, even if the old work is still running.
func (p *Prefetch[T]) Take(key string, fallback func() (T, error)) (T, error) {
	p.mu.Lock()
	j := p.jobs[key]
	delete(p.jobs, key)
	p.mu.Unlock()
	if !j.isFresh() {
		return fallback()
	}
	<-j.done
	return j.value, j.err
}
