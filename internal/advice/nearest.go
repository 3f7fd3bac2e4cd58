package advice

import "slices"

// NearestWord returns the first of the choices that is fewest edits away from word, and the number of edits.
func NearestWord(word string, choices []string) (choice string, distance int) {
	choice = slices.MinFunc(choices, func(a, b string) int { return EditDistance(word, a) - EditDistance(word, b) })
	return choice, EditDistance(word, choice)
}

// EditDistance returns the Levenshtein distance.
func EditDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0]++
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
