// Package render has what gpuhotplugctl, kubectl-gpu and gpu print alike: tables, JSON, escaped text and exit statuses.
package render
