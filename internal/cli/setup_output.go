package cli

import (
	"fmt"
	"slices"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/cli/console"
	"github.com/gpuhotplug/gpuhotplug/internal/setup"
)

func (a *app) printSetup(result setup.Result, err error) error {
	if err != nil {
		return err
	}
	if result.Credential == setup.Stdout {
		a.Out.Write(result.Kubeconfig)
		a.PrintWarnings(result.Warnings)
		return nil
	}
	selfService := "not granted"
	if result.SelfService {
		selfService = "granted"
	}
	a.Print(result, table{
		{"Node:", result.Node},
		{"Credential:", result.Credential},
		{"API server:", result.Server},
		{"Service account:", result.ServiceAccount},
		{"Priority:", fmt.Sprint(result.Priority)},
		{"Self-service:", selfService},
	})
	a.PrintWarnings(result.Warnings)
	if result.Credential == setup.DefaultCredential {
		a.Notef("note: if the daemon is not running yet, start it with `systemctl enable --now gpuhotplugd`")
	} else {
		a.Notef("note: the daemon on %s looks for this file at %s; keep it readable by root only", result.Node, setup.DefaultCredential)
	}
	return nil
}

func (a *app) printManifests(opts setup.Options) error {
	manifests, err := setup.Print(opts)
	if err != nil {
		return err
	}
	if a.Output == console.JSON {
		a.PrintValue(manifests)
		return nil
	}
	text, err := manifests.YAML()
	a.Out.Write(text)
	return err
}

func (a *app) printIdentities(identities []setup.Identity, err error) error {
	if err != nil {
		return err
	}
	rows := table{{"NODE", "STATE", "SERVICE ACCOUNT", "CREATED"}}
	for _, identity := range identities {
		rows = append(rows, []string{identity.Node, identity.State, identity.ServiceAccount, identity.Created.Format(time.RFC3339)})
	}
	a.Print(map[string][]setup.Identity{"identities": identities}, rows)
	if slices.ContainsFunc(identities, func(i setup.Identity) bool { return i.State == setup.StateGone }) {
		a.Notef("note: to remove the identities of the nodes that are gone, run this with --prune in place of --list")
	}
	return nil
}

func (a *app) printRemoval(removal setup.Removal, err error) error {
	if err != nil {
		return err
	}
	var rows table
	for _, at := range removal.Attachments {
		rows = append(rows, []string{"Detached:", fmt.Sprintf("%s from %s/%s", at.GPU.UUID, at.Namespace, at.Pod)})
	}
	for _, what := range removal.Removed {
		rows = append(rows, []string{"Removed:", what})
	}
	a.Print(removal, rows)
	if len(rows) == 0 {
		a.Notef("note: there was nothing to remove")
	}
	a.PrintWarnings(removal.Warnings)
	return nil
}
