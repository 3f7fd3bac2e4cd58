package config

import (
	"strings"
	"testing"
)

func TestChargebackLabelsKeepTheirOrderAndCase(t *testing.T) {
	want := defaults()
	want.Chargeback.Labels = []string{"team", "example.com/Cost-Center"}
	for _, value := range []string{
		`["team", "example.com/Cost-Center"]`,
		"[\n  'team', # who pays\n  'example.com/Cost-Center',\n]",
		`["team", " example.com/Cost-Center ", "team"]`,
		`"team, example.com/Cost-Center,"`,
	} {
		wantConfig(t, want, "[chargeback]\nlabels = "+value)
	}
	wantConfig(t, want, "[chargeback]\nlabels = ['user']", "--chargeback-labels", "team,example.com/Cost-Center")
	wantConfig(t, defaults(), "[chargeback]\nlabels = ['user']", "--chargeback-labels", "")
}

func TestBadChargebackLabelsAreRefusedWithTheirCause(t *testing.T) {
	for value, phrase := range map[string]string{
		`["team=vision"]`:                   "without a value",
		`["cost center"]`:                   `"cost center" is not a label's key`,
		`["a/b/c"]`:                         "is not a label's key",
		`"team;user"`:                       "is not a label's key",
		`"` + strings.Repeat("x", 64) + `"`: "is not a label's key",
		`"a,b,c,d,e,f,g,h,i"`:               "more than 8 labels",
		`[1]`:                               "a list of names in quotes",
		`{team = "vision"}`:                 "a list of names in quotes",
	} {
		if _, err := loadText(t, "[chargeback]\nlabels = "+value); err == nil || !strings.Contains(err.Error(), ":2: chargeback.labels: ") || !strings.Contains(err.Error(), phrase) {
			t.Errorf("%s: got %v, want %q", value, err, phrase)
		}
	}
	if _, err := loadText(t, "[chargeback]\nlabels = 'a,b,c,d,e,f,g,h,a'"); err != nil {
		t.Errorf("8 labels and a repeated one: %v", err)
	}
}
