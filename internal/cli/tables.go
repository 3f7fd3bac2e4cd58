package cli

import (
	"slices"
	"strconv"
	"strings"

	"github.com/gpuhotplug/gpuhotplug/api"
)

func attachmentRows(attachments []api.Attachment) table {
	if len(attachments) == 0 {
		return nil
	}
	gangs := slices.ContainsFunc(attachments, func(a api.Attachment) bool { return a.Gang != "" })
	var rows table
	add := func(gang string, cells ...string) {
		if gangs {
			cells = append(cells, gang)
		}
		rows = append(rows, cells)
	}
	add("GANG", "NAMESPACE", "POD", "CONTAINER", "INDEX", "UUID", "DEVICE", "STATE")
	for _, a := range attachments {
		var index, device string
		if a.GPU.UUID != "" {
			index, device = strconv.Itoa(a.GPU.Index), deviceOf(a.GPU)
		}
		add(a.Gang, a.Namespace, a.Pod, a.Container, index, a.GPU.UUID, device, string(a.State))
	}
	return rows
}

func gpuRows(gpus []api.GPUStatus) table {
	if len(gpus) == 0 {
		return nil
	}
	rows := table{{"INDEX", "UUID", "DEVICE", "NAME", "STATE", "HOLDERS"}}
	for _, gpu := range gpus {
		holders := make([]string, len(gpu.Holders))
		for i, h := range gpu.Holders {
			holders[i] = h.Namespace + "/" + h.Pod + "/" + h.Container
		}
		rows = append(rows, []string{
			strconv.Itoa(gpu.Index), gpu.UUID, deviceOf(gpu.GPU), gpu.Name, string(gpu.State), strings.Join(holders, ","),
		})
	}
	return rows
}

// deviceOf is empty for a GPU that has not told the driver who it is.
func deviceOf(gpu api.GPU) string {
	if gpu.UUID == "" || gpu.Minor < 0 {
		return ""
	}
	return "/dev/nvidia" + strconv.Itoa(gpu.Minor)
}

func processRows(processes []api.Process) table {
	rows := table{{"PID", "CONTAINER PID", "COMMAND", "GPU", "USE"}}
	for _, p := range processes {
		use := "only open"
		if p.Computing {
			use = "computing"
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
