// Package doctor checks everything that an attach depends on, and gives a remedy for each failure. It changes nothing.
package doctor

import (
	"cmp"
	"context"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/config"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/cri"
	"github.com/gpuhotplug/gpuhotplug/internal/cri/nri"
	"github.com/gpuhotplug/gpuhotplug/internal/discover"
	"github.com/gpuhotplug/gpuhotplug/internal/doctor/accessaudit"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/driverfiles"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/version"
)

// Parts are the daemon's own components, so that doctor sees what the daemon sees.
type Parts struct {
	Config config.Config
	// Reload reads the settings as the next start of the daemon would.
	Reload func() (config.Config, error)
	// Root is the directory that holds the host's files. Paths are the paths that Runtime and Pool connect to.
	Root  string
	Paths discover.Paths

	Ledger  *ledger.Ledger
	Cluster *kube.Cluster
	Runtime *cri.Runtime
	Pool    *reserve.Pool
	Host    *container.Host
	Auditor *accessaudit.Auditor
	Driver  Driver
	NRI     *nri.Plugin
	// OnDemand describes the on-demand GPUs of a running daemon. It is nil for --doctor.
	OnDemand func(context.Context) (string, error)
	// Uncounted says how many attachments lack a GPUAttachment, and whether the cluster has that kind. It is nil for --doctor.
	Uncounted func(context.Context) (n int, on bool, err error)
	// Requests is nil for --doctor.
	Requests *Requests
	// Manager is used only for listing and for dry runs.
	Manager interface {
		List(context.Context, api.ListRequest) (api.ListResult, error)
		Attach(context.Context, api.AttachRequest) (api.Result, error)
	}
}

// Run serves the doctor method. It returns an error only for an invalid request.
func Run(ctx context.Context, parts Parts, req api.DoctorRequest) (api.DoctorResult, error) {
	if req.Pod == "" && req.Namespace != "" {
		return api.DoctorResult{}, api.Errorf(api.ErrInvalid, "a namespace is given without a pod: name the pod, or leave the namespace out")
	}
	// List validates the namespace and the pod's name.
	if _, err := parts.Manager.List(ctx, api.ListRequest(req)); err != nil {
		return api.DoctorResult{}, err
	}
	req.Namespace = cmp.Or(req.Namespace, corev1.NamespaceDefault)
	c := checker{parts: parts, finder: driverfiles.NewFinder(parts.Driver, parts.Config.DriverFileSettings())}
	var checks []api.Check
	if !parts.Config.Doctor {
		checks = []api.Check{{Name: "daemon", Status: api.CheckOK, Message: "gpuhotplugd " + version.String() + " answers at " + parts.Config.Socket}}
	}
	return api.DoctorResult{Checks: append(checks, run(ctx, c.checks(req))...)}, nil
}
