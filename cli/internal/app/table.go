package app

import (
	"os"
	"slices"
	"strings"

	"github.com/charmbracelet/x/ansi"
	"golang.org/x/term"
)

const (
	gap = 2
	// shortestProse is as far as a column is cut.
	shortestProse = 20
)

// List is the Data of a command that lists.
type List[T any] struct{ Items []T }

// Table returns a list, with a row of text for each item, or empty if there are none.
func Table[T any](items []T, empty, header string, row func(T) []string) Result {
	if len(items) == 0 {
		return Say(List[T]{[]T{}}, "%s", empty)
	}
	rows := [][]string{strings.Fields(header)}
	for _, item := range items {
		rows = append(rows, row(item))
	}
	width, _, _ := term.GetSize(int(os.Stdout.Fd()))
	return Result{List[T]{items}, fit(rows, width)}
}

// Columns lines cells up.
func Columns(rows ...[]string) string { return layOut(rows, measure(rows)) }

func measure(rows [][]string) (widths []int) {
	for _, cells := range rows {
		for i, cell := range cells {
			if i == len(widths) {
				widths = append(widths, 0)
			}
			widths[i] = max(widths[i], ansi.StringWidth(Clean(cell)))
		}
	}
	return widths
}

func layOut(rows [][]string, widths []int) string {
	var text strings.Builder
	for _, cells := range rows {
		var line strings.Builder
		for i, cell := range cells {
			cell = ansi.Truncate(Clean(cell), widths[i], "…")
			line.WriteString(cell + strings.Repeat(" ", widths[i]+gap-ansi.StringWidth(cell)))
		}
		text.WriteString(strings.TrimRight(line.String(), " ") + "\n")
	}
	return text.String()
}

// fit lays a table out for a terminal, or with a width of zero for a pipe. It cuts only the widest column of prose,
// never a name, an id or a URL. If that is not enough, each row becomes a record with a line for each cell.
func fit(rows [][]string, width int) string {
	widths := measure(rows)
	over, prose := -gap-width, -1
	for i, w := range widths {
		over += w + gap
		if (prose < 0 || w > widths[prose]) && slices.ContainsFunc(rows, func(row []string) bool { return strings.Contains(row[i], " ") }) {
			prose = i
		}
	}
	switch {
	case width <= 0 || over <= 0:
	case prose >= 0 && widths[prose]-over >= shortestProse:
		widths[prose] -= over
	default:
		var records [][]string
		for _, cells := range rows[1:] {
			for i, cell := range cells {
				if cell != "" {
					records = append(records, []string{rows[0][i], cell})
				}
			}
			records = append(records, nil)
		}
		return Columns(records[:len(records)-1]...)
	}
	return layOut(rows, widths)
}
