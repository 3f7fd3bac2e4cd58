package config

import (
	"strings"
	"testing"
)

func TestMetricsAreOnLoopbackUnlessAnAddressIsGiven(t *testing.T) {
	for text, want := range map[string]string{
		"": "", "9479": "127.0.0.1:9479", ":9479": "127.0.0.1:9479", "localhost:9479": "127.0.0.1:9479",
		"0.0.0.0:9479": "0.0.0.0:9479", "[::1]:9479": "[::1]:9479", "10.0.0.7:9479": "10.0.0.7:9479",
	} {
		if got, err := loadText(t, `metrics_address = "`+text+`"`); err != nil || got.MetricsAddress != want {
			t.Errorf("%q: got %q, %v, want %q", text, got.MetricsAddress, err, want)
		}
	}
	for _, text := range []string{"0", "65536", "-1", "on", "10.0.0.7", "node:9479", "http://127.0.0.1:9479", ":"} {
		if _, err := loadText(t, `metrics_address = "`+text+`"`); err == nil || !strings.Contains(err.Error(), ":1: metrics_address: ") {
			t.Errorf("%q: got %v", text, err)
		}
	}
}
