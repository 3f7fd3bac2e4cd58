package selfservice

import (
	"encoding/json"
	"testing"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestReleased(t *testing.T) {
	var facts []string
	for _, key := range append(annotation.RequestKeys(), annotation.ReplyID) {
		facts = append(facts, "annotation "+key)
	}
	for _, reason := range []string{
		annotation.ReasonRefused, annotation.ReasonWaiting, annotation.ReasonFailed, annotation.ReasonUnchanged, annotation.ReasonWarning,
		annotation.ReasonServed, annotation.ReasonStatus,
	} {
		facts = append(facts, "event "+reason)
	}
	for key := range (target.RequestInfo{ID: "1", ReplyID: "2", Kind: api.ErrBusy, Final: true, Reply: "{}"}).Annotations() {
		facts = append(facts, "event annotation "+key)
	}
	text, err := json.Marshal(annotation.Reply{Pending: true, Result: api.Result{Attachments: []api.Attachment{}}})
	testenv.Must(t, err)
	var fields map[string]any
	testenv.Must(t, json.Unmarshal(text, &fields))
	for field := range fields {
		facts = append(facts, "reply field "+field)
	}
	testenv.Released(t, facts)
}
