package config

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gpuhotplug/gpuhotplug/internal/advice"
)

// nearest names the setting or the table that was most likely meant by key, and says where in the file a setting goes.
func nearest(key string, settings []setting) string {
	key = strings.ToLower(key)
	// A correct name in the wrong table counts as an exact match.
	cost := func(s setting) int {
		return min(advice.EditDistance(key, s.key), advice.EditDistance(baseName(key), baseName(s.key)))
	}
	best := slices.MinFunc(settings, func(a, b setting) int { return cost(a) - cost(b) })
	var tables []string
	for _, s := range settings {
		if table, _, nested := strings.Cut(s.key, "."); nested {
			tables = append(tables, table)
		}
	}
	if table, distance := advice.NearestWord(key, tables); distance < cost(best) {
		return fmt.Sprintf("the nearest valid table is [%s]", table)
	}

	const lead = "the nearest valid key is "
	if table, name, nested := strings.Cut(best.key, "."); nested {
		return lead + fmt.Sprintf("%q, under [%s]", name, table)
	}
	if strings.Contains(key, ".") {
		return lead + fmt.Sprintf("%q, above the first table", best.key)
	}
	return lead + fmt.Sprintf("%q", best.key)
}

func baseName(key string) string { return key[strings.LastIndexByte(key, '.')+1:] }
