package cli

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/render"
)

func attachmentRows(attachments []api.Attachment, wide bool) table {
	if len(attachments) == 0 {
		return nil
	}
	rows := table{{"NAMESPACE", "POD", "CONTAINER", "INDEX", "UUID", "DEVICE", "STATE", "GANG", "TIME LEFT", "IDLE LIMIT"}}
	for _, a := range attachments {
		var index, left, idle string
		if a.GPU.UUID != "" {
			index = strconv.Itoa(a.GPU.Index)
		}
		if a.State != api.StateDetached {
			left, idle = render.TimeLeft(a.ExpiresAt), render.IdleLimit(a)
		}
		rows = append(rows, []string{a.Namespace, a.Pod, a.Container, index, a.GPU.UUID, render.DevicePath(a.GPU), string(a.State), a.Gang, left, idle})
	}
	if wide {
		rows[0] = append(rows[0], "ID", "SOURCE", "RESOURCE", "SLAVE POD", "AGE")
		for i, a := range attachments {
			var age string
			if !a.AttachedAt.IsZero() {
				age = render.ShortDuration(time.Since(a.AttachedAt))
			}
			rows[i+1] = append(rows[i+1], a.ID, a.Source, a.Resource, a.SlavePod, age)
		}
	}
	return rows.WithoutEmpty("GANG", "TIME LEFT", "IDLE LIMIT")
}

func queueRows(queue []api.Waiter) table {
	if len(queue) == 0 {
		return nil
	}
	rows := table{{"PLACE", "NAMESPACE", "POD", "CONTAINER", "COUNT", "RESOURCE", "SOURCE", "WAITED", "TIME LEFT", "BLOCKING", "REASON"}}
	for _, w := range queue {
		rows = append(rows, []string{
			strconv.Itoa(w.Place), w.Namespace, w.Pod, w.Container, strconv.Itoa(w.Count), w.Resource, w.Source,
			render.ShortDuration(time.Since(w.Since)), render.TimeLeft(w.Until), yesOrNo(w.Blocking), w.Reason,
		})
	}
	return rows
}

func gpuRows(gpus []api.GPUStatus, wide bool) table {
	if len(gpus) == 0 {
		return nil
	}
	rows := table{{"INDEX", "UUID", "DEVICE", "NAME", "STATE", "MEMORY", "UTIL", "HOLDERS"}}
	for _, gpu := range gpus {
		holders := make([]string, len(gpu.Holders))
		for i, h := range gpu.Holders {
			holders[i] = strings.TrimSuffix(h.Namespace+"/"+h.Pod+"/"+h.Container, "/") // a claim can have a GPU that no container gets
		}
		var memory, utilisation string
		if gpu.Memory != nil {
			memory = fmt.Sprintf("%d/%dMiB", gpu.Memory.UsedBytes>>20, gpu.Memory.TotalBytes>>20)
		}
		if gpu.UtilizationPercent != nil {
			utilisation = fmt.Sprintf("%d%%", *gpu.UtilizationPercent)
		}
		rows = append(rows, []string{
			strconv.Itoa(gpu.Index), gpu.UUID, render.DevicePath(gpu.GPU), gpu.Name, string(gpu.State), memory, utilisation, strings.Join(holders, ","),
		})
	}
	if wide {
		rows[0] = append(rows[0], "BUS ID")
		for i, gpu := range gpus {
			rows[i+1] = append(rows[i+1], gpu.BusID)
		}
	}
	return rows
}

func processRows(processes []api.Process) table {
	rows := table{{"PID", "CONTAINER PID", "COMMAND", "GPU", "USE"}}
	for _, p := range processes {
		use := "only open"
		if p.Computing {
			use = "computing"
		} else if p.Unconfirmed {
			use = "unconfirmed"
		}
		if p.Foreign {
			use += ", in another container"
		}
		rows = append(rows, []string{strconv.Itoa(p.PID), strconv.Itoa(p.ContainerPID), p.Command, p.GPU, use})
	}
	return rows
}

func summaryRows(status api.Status) table {
	return table{
		{"Ready:", yesOrNo(status.Ready)},
		{"Version:", status.Version},
		{"Node:", status.Node},
		{"Attachments:", strconv.Itoa(status.Attachments)},
	}
}

func componentRows(components []api.Component) table {
	rows := table{{"COMPONENT", "OK", "DETAIL"}}
	for _, c := range components {
		rows = append(rows, []string{c.Name, yesOrNo(c.OK), c.Detail})
	}
	return rows
}

func yesOrNo(yes bool) string {
	if yes {
		return "yes"
	}
	return "no"
}
