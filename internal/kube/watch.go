package kube

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

// Watch calls handle for each event of the watch at path. It returns nil when the server ends the watch in good order.
func Watch[T any](ctx context.Context, c *Client, path string, handle func(watch.EventType, *T)) error {
	body, err := c.send(ctx, http.MethodGet, path, nil)
	if err != nil {
		return err
	}
	defer body.Close()
	for decoder := json.NewDecoder(body); ; {
		var event struct {
			Type   watch.EventType `json:"type"`
			Object json.RawMessage `json:"object"`
		}
		if err := decoder.Decode(&event); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return unreachable(err)
		}
		if event.Type == watch.Error {
			var status metav1.Status
			if err := json.Unmarshal(event.Object, &status); err != nil {
				return unreachable(err)
			}
			return statusError(status)
		}
		object := new(T)
		if err := json.Unmarshal(event.Object, object); err != nil {
			return unreachable(err)
		}
		handle(event.Type, object)
	}
}
