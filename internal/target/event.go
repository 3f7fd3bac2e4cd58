package target

import (
	"fmt"
	"maps"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// These are the annotations of an Event about an annotation request. They let a program follow its request without reading messages.
const (
	RequestIDKey = "gpuhotplug.io/request-id"
	ReplyIDKey   = "gpuhotplug.io/reply-id"
	ErrorKindKey = "gpuhotplug.io/error-kind"
	FinalKey     = "gpuhotplug.io/final"
	ReplyKey     = "gpuhotplug.io/reply"
)

// Event becomes a Kubernetes Event on the target's pod.
type Event struct {
	Target  Target
	Warning bool
	// Reason is a word in UpperCamelCase.
	Reason  string
	Message string
	Request RequestInfo
}

// RequestInfo says which annotation request an Event is about, and what has become of it. It is zero for other Events.
type RequestInfo struct {
	ID, ReplyID string
	// Kind is empty unless something has failed.
	Kind api.Kind
	// Final says that the Event has the request's outcome, and not its progress.
	Final bool
	// Reply is JSON for the client that has set ReplyID.
	Reply string
}

// Annotations leaves out the fields that are zero.
func (r RequestInfo) Annotations() map[string]string {
	annotations := map[string]string{RequestIDKey: r.ID, ReplyIDKey: r.ReplyID, ErrorKindKey: string(r.Kind), ReplyKey: r.Reply}
	if r.Final {
		annotations[FinalKey] = "true"
	}
	maps.DeleteFunc(annotations, func(_, value string) bool { return value == "" })
	return annotations
}

// RequestInfoFrom is the inverse of [RequestInfo.Annotations].
func RequestInfoFrom(annotations map[string]string) RequestInfo {
	return RequestInfo{
		ID: annotations[RequestIDKey], ReplyID: annotations[ReplyIDKey], Kind: api.Kind(annotations[ErrorKindKey]),
		Final: annotations[FinalKey] == "true", Reply: annotations[ReplyKey],
	}
}

// Recorder records Events. It must not block.
type Recorder func(Event)

// Normal records an Event of the type Normal.
func (record Recorder) Normal(t Target, reason, format string, args ...any) {
	record(Event{Target: t, Reason: reason, Message: fmt.Sprintf(format, args...)})
}

// Warning records an Event of the type Warning.
func (record Recorder) Warning(t Target, reason, format string, args ...any) {
	record(Event{Target: t, Warning: true, Reason: reason, Message: fmt.Sprintf(format, args...)})
}
