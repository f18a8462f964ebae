package bench

import (
	"bytes"
	"errors"
	"fmt"
	"html"
	"math"
	"slices"
)

// The chart's geometry, in pixels.
const (
	chartWidth = 720
	plotLeft   = 130
	plotRight  = 660
	plotTop    = 64
	barHeight  = 14
	groupGap   = 10
)

var barColours = []string{"#0b6bcb", "#e08a1e", "#2e8b57"}

// Chart draws each workload's ratio of rates as SVG. The scale is logarithmic
// and bars start at 1x, so a loss points left as far as an equal win points right.
func (r *Report) Chart() ([]byte, error) {
	rows := slices.DeleteFunc(slices.Clone(r.rows), func(row *row) bool { return !(row.ratio(figureRate) > 0) })
	if len(rows) == 0 {
		return nil, errors.New("a chart needs a workload that two servers have run")
	}
	low := -1.0
	high := 1.0 // Powers of two.
	var sizes []int
	for _, row := range rows {
		power := math.Log2(row.ratio(figureRate))
		low = min(low, math.Floor(power))
		high = max(high, math.Ceil(power))
		if !slices.Contains(sizes, row.members) {
			sizes = append(sizes, row.members)
		}
	}
	x := func(power float64) float64 { return plotLeft + (power-low)/(high-low)*(plotRight-plotLeft) }
	colour := func(members int) string { return barColours[slices.Index(sizes, members)%len(barColours)] }

	var bars, svg bytes.Buffer
	y := plotTop
	for i, row := range rows {
		if i == 0 || rows[i-1].scenario.Name != row.scenario.Name {
			y += groupGap
			fmt.Fprintf(&bars, `<text x="16" y="%d">%s</text>`+"\n", y+barHeight-2, row.scenario.Name)
		}
		ratio := row.ratio(figureRate)
		from := min(x(0), x(math.Log2(ratio)))
		to := max(x(0), x(math.Log2(ratio)))
		fmt.Fprintf(&bars, `<rect x="%.1f" y="%d" width="%.1f" height="%d" fill="%s"/>`, from, y, to-from, barHeight-2, colour(row.members))
		fmt.Fprintf(&bars, `<text x="%.1f" y="%d" font-size="11">%s</text>`+"\n", to+5, y+barHeight-4, times(ratio))
		y += barHeight
	}

	title := html.EscapeString(fmt.Sprintf("Operations a second: %s over %s", r.servers[0].Name, r.servers[1].Name))
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" font-family="sans-serif" font-size="13" fill="#222">`+"\n", chartWidth, y+40)
	fmt.Fprintf(&svg, `<title>%s</title><rect width="100%%" height="100%%" fill="#fff"/><text x="16" y="26" font-size="15" font-weight="bold">%[1]s</text>`+"\n", title)
	for i, members := range sizes {
		fmt.Fprintf(&svg, `<rect x="%d" y="40" width="12" height="12" fill="%s"/><text x="%d" y="51">%d-member cluster</text>`+"\n", 16+160*i, colour(members), 34+160*i, members)
	}
	for power := low; power <= high; power++ {
		stroke := "#e2e2e2"
		if power == 0 {
			stroke = "#222"
		}
		fmt.Fprintf(&svg, `<path d="M%.1f %dV%d" stroke="%s"/><text x="%.1[1]f" y="%[5]d" text-anchor="middle">%[6]gx</text>`+"\n", x(power), plotTop, y+groupGap, stroke, y+26, math.Exp2(power))
	}
	return slices.Concat(svg.Bytes(), bars.Bytes(), []byte("</svg>\n")), nil
}
