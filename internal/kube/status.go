package kube

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strconv"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
)

const maxStatusSize = 64 << 10

// responseError describes an unsuccessful response. Only a Status object is trusted to come from the API server:
// a 404 from a proxy in front of it must not be taken to mean that a pod is gone.
func responseError(resp *http.Response) error {
	// API Priority and Fairness rejects a request with this header and a body of plain text.
	if seconds, err := strconv.ParseUint(resp.Header.Get("Retry-After"), 10, 16); err == nil && resp.StatusCode == http.StatusTooManyRequests {
		return statusError(apierrors.NewTooManyRequests("too many requests, so retry later", max(1, int(seconds))).Status())
	}
	var status metav1.Status
	if err := json.NewDecoder(io.LimitReader(resp.Body, maxStatusSize)).Decode(&status); err != nil || status.Kind != "Status" {
		if resp.StatusCode == http.StatusNotFound {
			return unreachable(unknownPath("HTTP " + resp.Status))
		}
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

func unreachable(err error) error {
	return api.Errorf(api.ErrUnavailable, "the API server does not answer (%w): check the control plane and the network, then retry", err)
}

// statusDetails returns the details of the Status that err wraps. They are empty if there are none.
func statusDetails(err error) metav1.StatusDetails {
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok && status.ErrStatus.Details != nil {
		return *status.ErrStatus.Details
	}
	return metav1.StatusDetails{}
}

// IsPodNotFound reports whether err is the API server's answer that it has no pod of that name.
func IsPodNotFound(err error, name string) bool { return IsNotFound(err, "pods", name) }

// IsNotFound checks which object a 404 is about. The API server, and proxies that send Status objects,
// also answer 404 for a path that they do not serve.
func IsNotFound(err error, resource, name string) bool {
	details := statusDetails(err)
	return apierrors.IsNotFound(err) && details.Kind == resource && details.Name == name
}

// Unexpected describes a response that neither confirms nor denies that an object exists.
// cause is nil for a successful response with the wrong content.
func Unexpected(cause error) error {
	if cause == nil {
		return unreachable(errors.New("a proxy or another server sent something else than was requested"))
	}
	if errors.Is(cause, api.ErrNotFound) {
		return unreachable(unknownPath(cause.Error())) // not wrapped, so that no caller mistakes the error for not_found
	}
	return WithSetupHint(cause)
}

// unknownPath is a 404 that is not about any one object.
type unknownPath string

func (e unknownPath) Error() string { return string(e) }

// IsNotServed reports whether a request for a collection has failed because the server does not know its path, as when a CRD is missing.
func IsNotServed(err error) bool {
	_, unknown := errors.AsType[unknownPath](err)
	return unknown || apierrors.IsNotFound(err) && statusDetails(err).Name == ""
}
