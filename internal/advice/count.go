package advice

import "fmt"

// CountOf returns a number with its noun, such as "1 GPU" or "2 slave pods".
func CountOf[N int | int64](n N, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}
