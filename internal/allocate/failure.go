package allocate

import (
	"errors"
	"fmt"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/advice"
	"github.com/gpuhotplug/gpuhotplug/internal/quota"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
)

// This file has the reasons why a request cannot be served now, and what each means for the request and for the queue. It does no I/O.

// refusal is why a request cannot be served now.
type refusal struct {
	reason, advice string
	// state is what the request does if it waits: waiting holds free GPUs for it, and stalled does not.
	state state
	// permanent says that it is not worth starting to wait.
	permanent bool
}

func (r *refusal) Error() string { return r.reason + ": " + r.advice }

func (r *refusal) Unwrap() error { return api.Errorf(api.ErrInsufficient, "%s", r.Error()) }

func refuse(s state, advice, format string, args ...any) *refusal {
	return &refusal{reason: fmt.Sprintf(format, args...), advice: advice, state: s}
}

var errCordoned = errors.New("the node is cordoned, which pauses the queue")

// Stalled marks a temporary error that free GPUs would not fix. A request that waits for it holds up no other request.
func Stalled(err error) error { return stalledError{err} }

type stalledError struct{ error }

func (e stalledError) Unwrap() error { return e.error }

// isShortage reports whether our rules have refused a request only because too few GPUs are free.
func isShortage(err error) bool {
	refused, ok := errors.AsType[*refusal](err)
	return ok && refused.state == waiting
}

// isSchedulerRefusal reports whether the scheduler has no room for a request that our own rules allow.
func isSchedulerRefusal(err error) bool {
	_, ours := errors.AsType[*refusal](err)
	return !ours && errors.Is(err, api.ErrInsufficient)
}

func isOverQuota(err error) bool {
	_, exceeded := errors.AsType[*quota.Exceeded](err)
	return exceeded
}

// stateAfter returns what a request does after an error, and false if waiting would not help.
func (e entry) stateAfter(err error) (state, bool) {
	if refused, ok := errors.AsType[*refusal](err); ok {
		return refused.state, !refused.permanent || e.state != arriving
	}
	if _, ok := errors.AsType[stalledError](err); ok || errors.Is(err, reserve.ErrNotInClass) {
		return stalled, true
	}
	if isOverQuota(err) {
		return overLimit, true
	}
	temporary := errors.Is(err, api.ErrInsufficient) || errors.Is(err, api.ErrUnavailable) || errors.Is(err, errCordoned)
	if !e.resolved {
		return stalled, temporary
	}
	return waiting, temporary
}

// reasonOf returns an error's message without the advice, which is not for a request that waits.
func reasonOf(cause error) string {
	if refused, ok := errors.AsType[*refusal](cause); ok {
		return refused.reason
	} else if exceeded, ok := errors.AsType[*quota.Exceeded](cause); ok {
		return exceeded.Reason
	}
	return advice.OneLine(cause)
}

// publicReason says what a request waits for, in words that name no other pod and that seldom change.
func publicReason(cause error) string {
	refused, ours := errors.AsType[*refusal](cause)
	_, isStalled := errors.AsType[stalledError](cause)
	switch {
	case isShortage(cause):
		return "too few of the node's GPUs are free"
	case ours:
		return refused.reason
	case isStalled:
		return "the container is not running"
	case errors.Is(cause, errCordoned):
		return errCordoned.Error()
	case isSchedulerRefusal(cause):
		return "the scheduler has no room on the node for the reservation"
	}
	return "the node cannot attach GPUs at the moment"
}
