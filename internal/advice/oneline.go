package advice

import (
	"slices"
	"strings"
)

// OneLine returns an error's message with "; " between the errors that [errors.Join] put on separate lines.
//
// It finds those errors by unwrapping, so any other line break stays in the message. Such a break may come
// from a container, and whoever prints the message escapes it.
func OneLine(err error) string {
	message := err.Error()
	if !strings.Contains(message, "\n") {
		return message
	}
	var causes []error
	switch wrapper := err.(type) { //nolint:errorlint // this function does the unwrapping
	case interface{ Unwrap() error }:
		causes = []error{wrapper.Unwrap()}
	case interface{ Unwrap() []error }:
		causes = wrapper.Unwrap()
	}
	var original, flattened []string
	for _, cause := range causes {
		if cause != nil {
			original, flattened = append(original, cause.Error()), append(flattened, OneLine(cause))
		}
	}
	if message == strings.Join(original, "\n") {
		return strings.Join(slices.Compact(flattened), "; ")
	}
	for i := range original {
		message = strings.Replace(message, original[i], flattened[i], 1)
	}
	return message
}
