package chargeback

import (
	"cmp"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// These are the reasons that affect how an attachment is billed.
const (
	reasonMoved    = "moved"
	reasonRebooted = "rebooted"
	reasonUndone   = "undone"
	// reasonUnknown is for an attachment that left the ledger without a reason.
	reasonUnknown = "unknown"
)

// Record is the period for which one container had one GPU. Billing scripts read it, so fields can be added but not changed.
type Record struct {
	// ID is the attachment's ID.
	ID        string    `json:"id"`
	Node      string    `json:"node"`
	Namespace string    `json:"namespace"`
	Pod       string    `json:"pod"`
	PodUID    string    `json:"podUID"`
	Container string    `json:"container"`
	Source    string    `json:"source"`
	Resource  string    `json:"resource"`
	GPU       string    `json:"gpu"`
	GPUName   string    `json:"gpuName"`
	Start     time.Time `json:"start"`
	End       time.Time `json:"end"`
	Seconds   int64     `json:"seconds"`
	Reason    string    `json:"reason"`
	// SlavePod is empty in the records of earlier releases.
	SlavePod string `json:"slavePod,omitempty"`
	// Labels are the pod's chosen labels, as they were when the GPU was requested.
	Labels api.Labels `json:"labels,omitzero"`
}

func newRecord(a api.Attachment, end time.Time) Record {
	return Record{
		ID: a.ID, Node: a.Node, Namespace: a.Namespace, Pod: a.Pod, PodUID: a.PodUID, Container: a.Container,
		Source: a.Source, Resource: a.Resource, GPU: a.GPU.UUID, GPUName: a.GPU.Name,
		Reason: cmp.Or(a.Reason, reasonUnknown), SlavePod: a.SlavePod, Labels: a.Labels,
	}.withPeriod(a.AttachedAt, end)
}

// withPeriod truncates both times to seconds, and never lets the period be negative.
func (r Record) withPeriod(start, end time.Time) Record {
	r.Start, r.End = start.UTC().Truncate(time.Second), end.UTC().Truncate(time.Second)
	if r.End.Before(r.Start) {
		r.End = r.Start
	}
	r.Seconds = int64(r.End.Sub(r.Start) / time.Second)
	return r
}

func (r Record) reservedBy(slavePod string) bool { return slavePod != "" && r.SlavePod == slavePod }
