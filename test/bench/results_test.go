//go:build bench

package bench

import (
	"fmt"
	"math"
	"slices"
	"time"
)

// The names of the series, and suffixes for them.
const (
	admission       = "admission"
	admissionSingly = "admission, 8 singly"
	admissionGang   = "admission, 8 as a gang"
	deletion        = "delete"
	deletionSingly  = "delete, 8 singly"
	deletionGang    = "delete, 8 as a gang"
	preparation     = "prepared claim"
	deallocation    = "delete, until the claim is deallocated"
	baseline        = "baseline"
	restart         = "restart"
	attach          = "attach"
	attachFirst     = "first attach, with 60 driver files"
	attachSingly    = "attach, 8 singly"
	attachGang      = "attach, 8 as a gang"
	detach          = "detach"
	detachLast      = "last detach, with 60 driver files"
	detachSingly    = "detach, 8 singly"
	detachGang      = "detach, 8 as a gang"
	move            = "move"
	list            = "list"
	cycle           = "attach and detach, back to back"
	attachBeside    = "attach, beside on-demand containers"
	attachOptedIn   = "attach to an on-demand container that has no GPU"
	driverInit      = "cuInit without our library"
	firstCall       = "first CUDA call, with a GPU free"
	laterCall       = "first CUDA call, when the container has its GPU"
	handover        = "from a program's exit to a waiting program's start"

	dropped    = ", until the kubelet has dropped the pod"
	freed      = ", until the scheduler has the GPU"
	byCLI      = ", CLI"
	byUnit     = ", by the systemd unit"
	byPod      = ", by the chart's pod"
	noObjects  = ", without a GPUAttachment"
	underQuota = ", with a GPUAttachment under a quota"
	withDRA    = ", with DRA"
	asNode     = ", with the daemon's credential"
	slowInit   = ", slow nvmlInit"
)

func amongPods(count int) string      { return fmt.Sprintf("attach, %d pods", count) }
func amongProcesses(count int) string { return fmt.Sprintf("detach, %d processes", count) }

type series []time.Duration

// percentile uses the nearest rank, so the 99th of fewer than 100 samples is the slowest.
func (s series) percentile(p float64) time.Duration {
	return slices.Sorted(slices.Values(s))[int(math.Ceil(p/100*float64(len(s))))-1]
}

func (s series) mean() (sum time.Duration) {
	for _, d := range s {
		sum += d
	}
	return sum / time.Duration(len(s))
}

func milliseconds(d time.Duration) string { return fmt.Sprintf("%.1f ms", d.Seconds()*1000) }

// row is a line of the table. met has a meaning only if there is a target.
type row struct {
	measure, figure, ratio, target string
	met                            bool
}

type results struct {
	times map[string]series
	// others are the rows that are not times.
	others []row
}

func (r *results) add(name string, took time.Duration) { r.times[name] = append(r.times[name], took) }
func (r *results) addRow(line row)                     { r.others = append(r.others, line) }

// rows returns the table, without the series that were not measured.
func (r *results) rows() []row {
	return slices.Concat(
		r.plain(admission), r.plain(deletion), r.plain(deletion+dropped), r.plain(baseline), r.plain(restart),
		r.against(attach, admission, 50, 1.4), r.against(attach, admission, 99, 1.7),
		r.against(attach, baseline, 50, 1.0/20), r.against(attach, restart, 50, 0), r.byPhase(attach),
		r.against(attach+byCLI, admission, 50, 0), r.byPhase(attach+byCLI),
		r.against(attachFirst, admission, 50, 1.8), r.byPhase(attachFirst),
		r.plain(admissionSingly), r.against(attachSingly, admissionSingly, 50, 1.4),
		r.plain(admissionGang), r.against(attachGang, admissionGang, 50, 1.2),
		r.against(detach+freed, deletion, 50, 2), r.against(detach, deletion, 50, 0), r.byPhase(detach),
		r.against(detach+byCLI, deletion, 50, 0), r.byPhase(detach+byCLI),
		r.against(detachLast+freed, deletion, 50, 2.2), r.against(detachLast, deletion, 50, 0), r.byPhase(detachLast),
		r.against(detachSingly, deletionSingly, 50, 0), r.against(detachGang, deletionGang, 50, 0),
		r.against(move, attach, 50, 1), r.byPhase(move),
		r.against(list, baseline, 50, 1.0/100), r.against(list+byCLI, baseline, 50, 1.0/20),
		r.withoutInitDelay(attach), r.against(detach+slowInit, detach, 50, 0),
		r.plain(amongPods(10)), r.against(amongPods(100), amongPods(10), 50, 1.3),
		r.plain(amongProcesses(100)), r.against(amongProcesses(1000), amongProcesses(100), 50, 10),
		r.plain(attach+byUnit), r.against(attach+byPod, attach+byUnit, 50, 1.1),
		r.plain(attach+noObjects), r.against(attach+underQuota, attach+noObjects, 50, 1.15), r.profile(attach+noObjects), r.profile(attach+underQuota),
		r.plain(cycle),
		r.profile(admission), r.profile(attach), r.profile(attachFirst), r.profile(admissionGang), r.profile(attachGang),
		r.profile(deletion), r.profile(detach), r.profile(detachLast),
		r.plain(attachBeside), r.against(attachOptedIn, attachBeside, 50, 0), r.plain(driverInit),
		r.addedTo(firstCall, 1.2), r.addedTo(laterCall, 1.0/10),
		r.against(handover, attachBeside, 50, 3),
		r.plain(preparation), r.against(attach+withDRA, preparation, 50, 1.4), r.byPhase(attach+withDRA),
		r.plain(preparation+asNode), r.against(attach+withDRA, preparation+asNode, 50, 1.4),
		r.plain(deallocation), r.against(detach+withDRA, deallocation, 50, 0), r.byPhase(detach+withDRA),
		r.profile(preparation), r.profile(preparation+asNode), r.profile(attach+withDRA),
		r.others,
	)
}

func (r *results) plain(name string) []row {
	s := r.times[name]
	if len(s) == 0 {
		return nil
	}
	return []row{{measure: name, figure: fmt.Sprintf("%s, p99 %s, n=%d", milliseconds(s.percentile(50)), milliseconds(s.percentile(99)), len(s))}}
}

func (r *results) byPhase(name string) (rows []row) {
	for _, phase := range phases() {
		rows = append(rows, r.plain(name+": "+phase)...)
	}
	return rows
}

// against compares a percentile of two series. A limit of 0 sets no target.
func (r *results) against(name, reference string, percentile, limit float64) []row {
	rows := r.plain(name)
	if rows == nil || len(r.times[reference]) == 0 {
		return rows
	}
	ratio := float64(r.times[name].percentile(percentile)) / float64(r.times[reference].percentile(percentile))
	if percentile != 50 {
		reference = fmt.Sprintf("p%g of %s", percentile, reference)
	}
	rows[0].ratio = factor(ratio) + " " + reference
	if limit > 0 {
		rows[0].target, rows[0].met = "at most "+factor(limit), ratio <= limit
	}
	return rows
}

// addedTo compares what a first CUDA call takes beyond the driver's own cuInit with an attach.
func (r *results) addedTo(name string, limit float64) []row {
	rows := r.plain(name)
	if rows == nil || len(r.times[attachBeside]) == 0 {
		return rows
	}
	added := r.times[name].percentile(50) - r.times[driverInit].percentile(50)
	ratio := float64(added) / float64(r.times[attachBeside].percentile(50))
	rows[0].ratio = fmt.Sprintf("adds %s, %.3g x %s", milliseconds(added), ratio, attachBeside)
	rows[0].target, rows[0].met = "at most "+factor(limit), ratio <= limit
	return rows
}

func factor(ratio float64) string {
	if ratio < 0.2 {
		return fmt.Sprintf("1/%.0f x", 1/ratio)
	}
	return fmt.Sprintf("%.3g x", ratio)
}

// withoutInitDelay checks that an operation does not wait for nvmlInit. If it did, it could not be faster than the delay.
func (r *results) withoutInitDelay(name string) []row {
	rows := r.against(name+slowInit, name, 50, 0)
	if rows != nil {
		rows[0].target, rows[0].met = fmt.Sprintf("under its delay of %v", initDelay), r.times[name+slowInit].percentile(50) < initDelay
	}
	return rows
}
