package kube

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
)

const maxStatusSize = 64 << 10

// refusal describes an answer that is no success. Only the API server's own Status counts as its word:
// a 404 from a proxy in front of it must not read as "the pod is gone".
func refusal(resp *http.Response) error {
	var status metav1.Status
	if err := json.NewDecoder(io.LimitReader(resp.Body, maxStatusSize)).Decode(&status); err != nil || status.Kind != "Status" {
		return unreachable(errors.New("HTTP " + resp.Status))
	}
	return statusError(status)
}

func statusError(status metav1.Status) error {
	kind := api.ErrUnavailable
	switch status.Code {
	case http.StatusNotFound:
		kind = api.ErrNotFound
	case http.StatusUnauthorized, http.StatusForbidden, http.StatusBadRequest, http.StatusUnprocessableEntity:
		// Admission webhooks and policies refuse with 400 and 422.
		kind = api.ErrDenied
	}
	return api.Errorf(kind, "the API server says: %w", &apierrors.StatusError{ErrStatus: status})
}
