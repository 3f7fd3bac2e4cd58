package journal

import (
	"log/slog"
	"strings"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/advice"
)

// Audit logs a request to change something. log must already have the attributes that identify the caller and the request.
func Audit(log *slog.Logger, method string, result api.Result, err error, took time.Duration) {
	log.Info(method, outcome(result, err), "duration", took.Round(time.Microsecond), "audit", true)
}

func outcome(result api.Result, err error) slog.Attr {
	if err != nil {
		return slog.Group("", "outcome", string(api.AsError(err).Kind), "error", advice.OneLine(err))
	}
	var gpus, pods []string
	for _, a := range result.Attachments {
		gpus, pods = append(gpus, a.GPU.UUID), append(pods, a.Namespace+"/"+a.Pod)
	}
	return slog.Group("", "outcome", "ok", "gpus", strings.Join(gpus, ","), "pods", strings.Join(pods, ","))
}
