package reserve

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve/dra"
)

const dryRunQuery = "?dryRun=All"

// Selection is what one slave pod asks for: Count devices.
type Selection struct {
	Count int
	// Class is the DeviceClass of the pod's claim, and Among has the IDs of the devices that the claim may get.
	// The device plugin uses neither.
	Class string
	Among []string
}

// Reservation is a slave pod and the GPUs that the kubelet gave it. DeviceIDs is empty unless the pod has all that it asked for.
type Reservation struct {
	Slave     string
	DeviceIDs []string
}

// CreateSlaves creates a number of slave pods with gpusEach GPUs from the device plugin, and waits until the kubelet has admitted
// all of them. On an error it also returns the pods that may exist, for the caller to release.
//
// It returns as soon as ctx ends. The API server may still complete a create that was cut short, even after the
// release that was meant to undo it, so the caller must also delete the orphans that appear in [Pool.Slaves].
func (p *Pool) CreateSlaves(ctx context.Context, spec Spec, pods, gpusEach int) ([]Reservation, error) {
	inputs, err := p.takePrefetched(ctx)
	if err != nil {
		return nil, err
	}
	if err := checkAdvertised(inputs.node, spec.resource(), pods*gpusEach); err != nil {
		return nil, err
	}
	reservations, err := p.createAll(ctx, inputs, spec, slices.Repeat([]Selection{{Count: gpusEach}}, pods), nil)
	if errors.Is(err, api.ErrInsufficient) {
		err = cmp.Or(p.checkSchedulerView(ctx, inputs.node, spec.resource()), err)
	}
	return reservations, err
}

// CreateClaimingSlaves is like [Pool.CreateSlaves] for a node with DRA. It creates a slave pod and a claim for each selection,
// with the spec's class, and waits until the driver has prepared all of their devices.
//
// confirm may be nil. Otherwise the claims are created only if it succeeds. A pod without its claim holds no GPU and can be deleted
// at once, whereas the kubelet needs seconds to give up a prepared claim.
func (p *Pool) CreateClaimingSlaves(ctx context.Context, spec Spec, selections []Selection, confirm func() error) ([]Reservation, error) {
	class := cmp.Or(p.DeviceClass(spec), driverClass(spec.Resource)) // the node may have just changed to the device plugin
	inputs, err := p.takePrefetched(ctx)
	if err == nil {
		err = p.checkClass(ctx, inputs, class)
	}
	if err != nil {
		return nil, err
	}
	selections = slices.Clone(selections)
	for i := range selections {
		selections[i].Class = class
	}
	return p.createAll(ctx, inputs, spec, selections, confirm)
}

// createAll creates a slave pod for each selection, all at once, and waits for their devices.
func (p *Pool) createAll(ctx context.Context, inputs podInputs, spec Spec, selections []Selection, confirm func() error) ([]Reservation, error) {
	reservations, errs := make([]Reservation, len(selections)), make([]error, len(selections))
	var creating sync.WaitGroup
	for i, selection := range selections {
		creating.Go(func() { reservations[i].Slave, errs[i] = p.create(ctx, "", inputs, spec, selection, confirm) })
	}
	creating.Wait()
	if err := joinDistinct(errs); err != nil {
		return reservations, err
	}
	return reservations, p.awaitDevices(ctx, reservations, selections)
}

// joinDistinct is [errors.Join] without repeated messages. The pods of one request usually fail for the same reason.
func joinDistinct(errs []error) error {
	var distinct []error
	for _, err := range errs {
		if err != nil && !slices.ContainsFunc(distinct, func(seen error) bool { return seen.Error() == err.Error() }) {
			distinct = append(distinct, err)
		}
	}
	return errors.Join(distinct...)
}

// CreatePlaceholder creates a slave pod for a spec without a target. It does not wait for the scheduler.
func (p *Pool) CreatePlaceholder(ctx context.Context, spec Spec) (string, error) {
	inputs, err := p.fetchInputs(ctx)
	if err != nil {
		return "", err
	}
	selection, err := p.selectAny(ctx, inputs, spec, 1)
	if err != nil {
		return "", err
	}
	return p.create(ctx, "", inputs, spec, selection, nil)
}

// DryRun makes every check that comes before a slave pod reaches the scheduler. It creates nothing.
func (p *Pool) DryRun(ctx context.Context, spec Spec, gpus int) error {
	inputs, err := p.fetchInputs(ctx)
	if err != nil {
		return err
	}
	selection, err := p.selectAny(ctx, inputs, spec, gpus)
	if err == nil && selection.Class == "" {
		err = checkAdvertised(inputs.node, spec.resource(), gpus)
	}
	if err == nil {
		_, err = p.create(ctx, dryRunQuery, inputs, spec, selection, nil)
	}
	return err
}

// selectAny returns the selection with which a slave pod can get any devices of the spec's resource.
func (p *Pool) selectAny(ctx context.Context, inputs podInputs, spec Spec, gpus int) (Selection, error) {
	selection := Selection{Count: gpus, Class: p.DeviceClass(spec)}
	if selection.Class == "" {
		return selection, nil
	}
	devices, err := p.Allocatable(ctx)
	for _, d := range devices {
		if d.Resource == string(spec.resource()) {
			selection.Among = append(selection.Among, d.ID)
		}
	}
	return selection, cmp.Or(err, p.checkClass(ctx, inputs, selection.Class))
}

// create creates one slave pod, and its claim if the selection has a class. It also returns the pod's name after an error.
// If confirm is not nil, it is called between creating the pod and the claim, and an error from it prevents the claim.
func (p *Pool) create(ctx context.Context, query string, inputs podInputs, spec Spec, selection Selection, confirm func() error) (string, error) {
	pod := manifest(spec, selection.Count, inputs.node, inputs.image, inputs.options)
	client, node, err := p.cluster.Connect(ctx)
	if err != nil {
		return pod.Name, err
	}
	if selection.Class == "" {
		return pod.Name, createPod(ctx, client, query, pod, nil)
	}
	// The pod comes first, so that it can own the claim. The scheduler waits for the claim,
	// and a pod that a crash leaves without one is deleted like any other orphan.
	p.awaitingClaim.Store(pod.Name, true)
	defer p.awaitingClaim.Delete(pod.Name)
	useClaim(pod, spec, selection.Count, node, selection.Class)
	var created metav1.PartialObjectMetadata
	if err = createPod(ctx, client, query, pod, &created); err == nil && confirm != nil {
		err = confirm()
	}
	if err != nil {
		return pod.Name, err
	}
	err = client.Create(ctx, dra.ClaimsPath+query, dra.NewClaim(&created, node, selection.Class, selection.Count, selection.Among), nil)
	return pod.Name, explainCreateError(ctx, client, "a slave pod's ResourceClaim", err)
}

// createPod posts a slave pod, and adapts it to a cluster that rejects the usual manifest.
func createPod(ctx context.Context, client *kube.Client, query string, pod *corev1.Pod, into any) error {
	err := client.Create(ctx, slavesPath+query, pod, into)
	if apierrors.IsForbidden(err) && strings.Contains(err.Error(), refusedBySCC) {
		// On OpenShift a fixed user ID needs a grant of the SCC nonroot-v2. Without one, the SCC restricted-v2,
		// which everyone may use, assigns an ID from the namespace's range.
		pod.Spec.SecurityContext.RunAsUser, pod.Spec.SecurityContext.RunAsGroup = nil, nil
		err = client.Create(ctx, slavesPath+query, pod, into)
	}
	if apierrors.IsInvalid(err) && strings.Contains(err.Error(), "lifecycle.preStop") {
		pod.Spec.Containers[0].Lifecycle = nil // before Kubernetes 1.30 there is no sleep action
		err = client.Create(ctx, slavesPath+query, pod, into)
	}
	return explainCreateError(ctx, client, "a slave pod", err)
}
